"""llama.cpp's own HTTP server, from the prebuilt xllamacpp, in a process of its own."""

import argparse
import signal

import xllamacpp

parser = argparse.ArgumentParser(description=__doc__)
for text in ("--model", "--alias"):
    parser.add_argument(text, required=True)
for number in ("--port", "--slots", "--context-length", "--threads"):
    parser.add_argument(number, type=int, required=True)
args = parser.parse_args()

params = xllamacpp.CommonParams()
params.model.path = args.model
params.model_alias = {args.alias}
params.hostnames = ["127.0.0.1"]
params.port = args.port
params.n_parallel = args.slots
params.n_ctx = args.slots * args.context_length
params.cpuparams.n_threads = params.cpuparams_batch.n_threads = args.threads
# A stream holds its HTTP thread to the end, so fewer threads than slots would cap the batch.
params.n_threads_http = args.slots + 2

server = xllamacpp.Server(params)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.pause()
