import { useSyncExternalStore } from "react";

const listeners = new Set<() => void>();

function notify() {
  for (const listener of listeners) listener();
}

function subscribe(listener: () => void) {
  listeners.add(listener);
  return () => listeners.delete(listener);
}

window.addEventListener("storage", notify); // another tab has written

/** One string in the browser's storage, which components can follow. */
export class Stored {
  constructor(
    private readonly storage: Storage,
    private readonly name: string,
  ) {}

  get(): string | null {
    return this.storage.getItem(this.name);
  }

  set(value: string | null) {
    if (value === null) this.storage.removeItem(this.name);
    else this.storage.setItem(this.name, value);
    notify();
  }
}

export function useStored(stored: Stored): string | null {
  return useSyncExternalStore(subscribe, () => stored.get());
}
