// Code that calls a model. It reads the key from the environment, and never holds it.

import type { Model } from "../api/types";

export type Tool = "curl" | "openai" | "xinf";

const QUESTION = "What is the capital of France?";
const OPENING = "Once upon a time";
const TEXTS = ["Paris is the capital of France.", "Cats eat fish."];
const RECORDING = "speech.wav";

function shell(word: string): string {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** On one line, and valid as both JSON and Python. */
function literal(value: string | number | object): string {
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${members(value).join(", ")}}`;
}

function members(value: object): string[] {
  return Object.entries(value).map(([name, each]) => `${literal(name)}: ${literal(each)}`);
}

function block(body: object, indent: string, step: string): string {
  return `{\n${members(body)
    .map((line) => indent + step + line)
    .join(",\n")}\n${indent}}`;
}

function call(method: string, body: object): string {
  const lines = Object.entries(body).map(([name, each]) => `    ${name}=${literal(each)},\n`);
  return `reply = client.${method}(\n${lines.join("")})`;
}

export function snippets(model: Model, root: string, needsKey: boolean): Record<Tool, string> {
  const uid = model.id;

  const curl = (route: string, ...flags: string[]) =>
    [
      `curl ${shell(`${root}/v1/${route}`)}`,
      ...(needsKey ? ['-H "Authorization: Bearer $XINF_API_KEY"'] : []),
      ...flags,
    ].join(" \\\n  ");
  const post = (route: string, body: object) =>
    curl(route, "-H 'Content-Type: application/json'", `-d ${shell(block(body, "  ", "  "))}`);
  const openai = (...lines: string[]) =>
    [
      `${needsKey ? "import os\n\n" : ""}from openai import OpenAI\n`,
      `client = OpenAI(\n    base_url=${literal(`${root}/v1`)},`,
      `    api_key=${needsKey ? 'os.environ["XINF_API_KEY"]' : '"unused"'},\n)`,
      ...lines,
    ].join("\n");
  const client = (...lines: string[]) =>
    [
      "from xinf import RESTfulClient\n",
      `model = RESTfulClient(${literal(root)}).get_model(${literal(uid)})`,
      ...lines,
    ].join("\n");
  const command = (verb: string, prompt: string) =>
    `xinf ${verb} ${shell(uid)} ${shell(prompt)} \\\n  --max-tokens 128 --endpoint ${shell(root)}`;

  if (model.model_type === "embedding") {
    const body = { model: uid, input: TEXTS };
    return {
      curl: post("embeddings", body),
      openai: openai(call("embeddings.create", body), "print(reply.data[0].embedding)"),
      xinf: client(
        `reply = model.create_embedding(${literal(TEXTS)})`,
        'print(reply["data"][0]["embedding"])',
      ),
    };
  }
  if (model.model_type === "rerank") {
    const body = { model: uid, query: QUESTION, documents: TEXTS };
    return {
      curl: post("rerank", body),
      openai: openai(
        `body = ${block(body, "", "    ")}`,
        'print(client.post("/rerank", body=body, cast_to=object)["results"])',
      ),
      xinf: client(
        `documents = ${literal(TEXTS)}`,
        `print(model.rerank(documents, ${literal(QUESTION)})["results"])`,
      ),
    };
  }
  if (model.model_type === "audio") {
    const open = `with open(${literal(RECORDING)}, "rb") as file:`;
    return {
      curl: curl("audio/transcriptions", `-F ${shell(`model=${uid}`)}`, `-F file=@${RECORDING}`),
      openai: openai(
        open,
        `    reply = client.audio.transcriptions.create(model=${literal(uid)}, file=file)`,
        "print(reply.text)",
      ),
      xinf: client(open, '    print(model.transcriptions(file.read())["text"])'),
    };
  }
  if (model.model_ability.includes("chat")) {
    const body = { model: uid, messages: [{ role: "user", content: QUESTION }], max_tokens: 128 };
    return {
      curl: post("chat/completions", body),
      openai: openai(
        call("chat.completions.create", body),
        "print(reply.choices[0].message.content)",
      ),
      xinf: command("chat", QUESTION),
    };
  }
  const body = { model: uid, prompt: OPENING, max_tokens: 128 };
  return {
    curl: post("completions", body),
    openai: openai(call("completions.create", body), "print(reply.choices[0].text)"),
    xinf: command("generate", OPENING),
  };
}
