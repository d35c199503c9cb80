// What the form holds, and the request that it stands for.

import type { EngineOffer, LaunchRequest } from "../api/types";
import { Stored, useStored } from "../stored";

/** An empty field leaves the choice to the server. */
const BLANK = {
  size: "",
  weights: "",
  model_engine: "",
  model_uid: "",
  replica: "",
  context_length: "",
  idle_timeout: "",
  model_type: "",
  quantization: "",
  download_hub: "",
  worker_ip: "",
  n_gpu: "",
  options: "",
};

export type Draft = typeof BLANK;
export type Edit = (changes: Partial<Draft>) => void;

/** Each model has its own, which lasts as long as the tab. */
export function useDraft(name: string): [Draft, Edit] {
  const saved = new Stored(sessionStorage, `xinf.draft.${name}`);
  const draft: Draft = { ...BLANK, ...JSON.parse(useStored(saved) ?? "{}") };
  return [draft, (changes) => saved.set(JSON.stringify({ ...draft, ...changes }))];
}

const TYPES = ["LLM", "embedding", "rerank", "audio"] as const;

export function toRequest(
  name: string,
  draft: Draft,
  variant: EngineOffer | undefined,
): LaunchRequest | Error {
  const text = (value: string) => value.trim() || undefined;
  const number = (value: string) => (value ? Number(value) : undefined);
  const fields: LaunchRequest = {
    model_name: name,
    model_uid: text(draft.model_uid),
    model_type: TYPES.find((type) => type === draft.model_type),
    model_engine: text(draft.model_engine),
    model_size_in_billions: variant?.model_size_in_billions ?? undefined,
    model_format: variant?.model_format,
    quantization: variant?.quantization ?? text(draft.quantization),
    download_hub: text(draft.download_hub),
    replica: number(draft.replica),
    context_length: number(draft.context_length),
    idle_timeout: number(draft.idle_timeout),
    worker_ip: text(draft.worker_ip),
    n_gpu: number(draft.n_gpu),
  };
  const options = parseOptions(draft.options);
  if (options instanceof Error) return options;
  const twice = Object.keys(options).find((key) => Object.hasOwn(fields, key));
  if (twice) return new Error(`Engine options: the form has a field of its own for ${twice}.`);
  return { ...fields, ...options };
}

function parseOptions(text: string): object | Error {
  try {
    const options: unknown = JSON.parse(text.trim() || "{}");
    if (options && typeof options === "object" && !Array.isArray(options)) return options;
    return new Error('Engine options should be a JSON object, like {"max_num_seqs": 8}.');
  } catch (error) {
    return new Error(`Engine options are not valid JSON. ${error}`);
  }
}

/** The uid that the server gives a launch that names none. */
export function usualUid(name: string): string {
  if (!/^[/.~]/.test(name)) return name;
  const last = name.replace(/\/+$|\.gguf$/i, "").replace(/.*\//, "");
  return /^\w[\w.:@+-]*$/.test(last) ? last : (last.match(/\w+/g)?.join("-") ?? "model");
}

/** A uid for a second launch of one model. Empty while the server's own choice is free. */
export function spareUid(name: string, taken: string[]): string {
  const usual = usualUid(name);
  if (!taken.includes(usual)) return "";
  let number = 2;
  while (taken.includes(`${usual}-${number}`)) number += 1;
  return `${usual}-${number}`;
}
