"""Run by an engine's own Python: reads command lines from stdin, and parses them as it would."""

import json
import sys
from pathlib import Path


def parse_vllm(words):
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(words)
    serve.validate(parsed)
    return parsed


def parse_sglang(words):
    from sglang.srt.server_args import prepare_server_args

    return prepare_server_args(words)


if __name__ == "__main__":
    engine, results = sys.argv[1:]
    parse = {"vLLM": parse_vllm, "SGLang": parse_sglang}[engine]
    found = []
    for words, names in json.load(sys.stdin):
        parsed = parse(words)
        found.append({name: getattr(parsed, name) for name in names})
    Path(results).write_text(json.dumps(found, default=vars))
