// How numbers and the API's own terms are written on the page.

import type { ModelType } from "./api/types";

export const TYPE_NAMES: Record<ModelType, string> = {
  LLM: "Language",
  embedding: "Embedding",
  rerank: "Rerank",
  audio: "Audio",
};

export function bytes(size: number): string {
  if (size >= 2 ** 30) return `${(size / 2 ** 30).toFixed(size >= 10 * 2 ** 30 ? 1 : 2)} GiB`;
  if (size >= 2 ** 20) return `${Math.round(size / 2 ** 20)} MiB`;
  return `${Math.ceil(size / 2 ** 10)} KiB`;
}

export function count(value: number): string {
  return Math.round(value).toLocaleString("en");
}

export function plural(value: number, noun: string): string {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** The catalog spells half a billion "0_5". */
export function billions(size: number | string): number {
  return Number(String(size).replace("_", "."));
}

export function parameters(size: number | string): string {
  const value = billions(size);
  return value < 1 ? `${Math.round(value * 1000)}M` : `${value}B`;
}

export function date(unixSeconds: number): string {
  return new Date(unixSeconds * 1000).toLocaleDateString("en", { dateStyle: "medium" });
}

export function formatName(format: string): string {
  return { pytorch: "PyTorch", ggufv2: "GGUF" }[format] ?? format.toUpperCase();
}

export function weightsName(format: string, quantization: string): string {
  const name = formatName(format);
  return ["NONE", name].includes(quantization.toUpperCase()) ? name : `${name} ${quantization}`;
}

export function deviceName(gpus: number[]): string {
  return gpus.length ? `GPU ${gpus.join(", ")}` : "CPU";
}

export function sentence(clause: string): string {
  return clause
    .replace(/^[a-z]+\b(?![.\w])/, (word) => word[0]?.toUpperCase() + word.slice(1))
    .replace(/\.?$/, ".");
}

export function sum(values: number[]): number {
  return values.reduce((total, value) => total + value, 0);
}
