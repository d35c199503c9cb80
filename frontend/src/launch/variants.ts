// A family's sizes and weights, from what each engine says of each of them.

import type { EngineOffer } from "../api/types";
import { weightsName } from "../words";
import type { Draft } from "./draft";

export function sizeOf(offer: EngineOffer): string {
  return String(offer.model_size_in_billions ?? "");
}

export function weightsOf(offer: EngineOffer): string {
  return weightsName(offer.model_format, offer.quantization);
}

export function isUsable(offer: EngineOffer): boolean {
  return offer.problem === null;
}

export function groupBy(offers: EngineOffer[], key: (offer: EngineOffer) => string) {
  const groups = new Map<string, EngineOffer[]>();
  for (const offer of offers) groups.set(key(offer), [...(groups.get(key(offer)) ?? []), offer]);
  return [...groups];
}

/** The offers for one variant: the draft's if it can run, or else the nearest that can. */
export function chosenOffers(offers: EngineOffer[], draft: Draft): EngineOffer[] {
  const prefer = (some: EngineOffer[], test: (offer: EngineOffer) => boolean) =>
    some.some(test) ? some.filter(test) : some;
  const sized = prefer(prefer(offers, isUsable), (each) => sizeOf(each) === draft.size);
  const [best] = prefer(sized, (each) => weightsOf(each) === draft.weights);
  if (!best) return [];
  return offers.filter(
    (each) => sizeOf(each) === sizeOf(best) && weightsOf(each) === weightsOf(best),
  );
}
