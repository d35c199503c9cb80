"""Answer a question from a folder of documents, with the three models of stack.toml."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xinf import RESTfulClient, XinfError

DOCUMENTS = Path(__file__).with_name("documents")
SHORTLIST = 5


@dataclass(frozen=True)
class Passage:
    source: str
    text: str


def read_passages(folder: Path) -> list[Passage]:
    """One for each paragraph."""
    return [
        Passage(file.name, " ".join(paragraph.split()))
        for file in sorted(folder.glob("*.txt"))
        for paragraph in file.read_text(encoding="utf-8").split("\n\n")
        if paragraph.strip()
    ]


def shortlist(client: RESTfulClient, question: str, passages: list[Passage]) -> list[Passage]:
    """A real application would embed its passages once, and keep the vectors."""
    reply = client.get_model("mini").create_embedding([question, *(p.text for p in passages)])
    query, *vectors = (item["embedding"] for item in reply["data"])
    cosines = np.array(vectors) @ query  # the vectors have unit length
    return [passages[index] for index in np.argsort(-cosines)[:SHORTLIST]]


def pick_best(client: RESTfulClient, question: str, passages: list[Passage]) -> Passage:
    reply = client.get_model("marco").rerank([p.text for p in passages], question, top_n=1)
    return passages[reply["results"][0]["index"]]


def answer(client: RESTfulClient, question: str, passage: Passage) -> str:
    prompt = f"{passage.text}\n\nAnswer in one sentence, from the text above. {question}"
    reply = client.get_model("smol").chat(
        [{"role": "user", "content": prompt}], generate_config={"temperature": 0, "max_tokens": 48}
    )
    return reply["choices"][0]["message"]["content"]


def main(question: str) -> None:
    with RESTfulClient() as client:
        passage = pick_best(client, question, shortlist(client, question, read_passages(DOCUMENTS)))
        print(f"From {passage.source}: {passage.text}\n")
        print(answer(client, question, passage))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit('Usage: python ask.py "QUESTION"')
    try:
        main(sys.argv[1])
    except XinfError as error:
        sys.exit(error.message)
