import { useSyncExternalStore } from "react";
import { ROOT } from "./api/client";

function subscribe(listener: () => void) {
  window.addEventListener("hashchange", listener);
  return () => window.removeEventListener("hashchange", listener);
}

/** The fragment `#/launch?model=NAME` is the page "launch", for that model. */
export function useRoute(): { page: string; model: string | null } {
  const hash = useSyncExternalStore(subscribe, () => location.hash);
  const [page = "", query] = hash.replace(/^#\/?/, "").split("?");
  return { page, model: new URLSearchParams(query).get("model") };
}

export function launchLink(model: string): string {
  return `#/launch?model=${encodeURIComponent(model)}`;
}

export function playgroundLink(uid: string): string {
  return `${ROOT}/playground/?model=${encodeURIComponent(uid)}`;
}
