import { MutationCache, QueryClient } from "@tanstack/react-query";
import createClient from "openapi-fetch";
import { Stored } from "../stored";
import type { paths } from "./schema";
import type { ErrorReply } from "./types";

export const ROOT = new URL(".", location.href).href.replace(/\/$/, "");

/** The playground reads this too. */
export const savedKey = new Stored(localStorage, "xinf.key");

/** A reply that says no. Any other error means that no reply came. */
export class Refusal extends Error {
  readonly code: string | null;
  readonly param: string | null;

  /** `body` is not ours if a proxy answered. */
  constructor(
    readonly status: number,
    body?: Partial<ErrorReply>,
  ) {
    super(body?.error?.message ?? `The server answered with status ${status}.`);
    this.code = body?.error?.code ?? null;
    this.param = body?.error?.param ?? null;
  }
}

export const queryClient: QueryClient = new QueryClient({
  // "always", because a server on this machine is there when the network is not.
  defaultOptions: {
    queries: { retry: false, networkMode: "always" },
    mutations: { networkMode: "always" },
  },
  mutationCache: new MutationCache({ onSettled: () => void refresh() }),
});

/** Dry runs are left out: they can be slow, and would refuse what has just been done. */
export function refresh(): Promise<void> {
  return queryClient.invalidateQueries({ predicate: (query) => query.queryKey[0] !== "dry run" });
}

export const api = createClient<paths>({ baseUrl: ROOT });

api.use({
  onRequest({ request }) {
    const key = savedKey.get();
    if (key && !request.headers.has("Authorization")) {
      request.headers.set("Authorization", `Bearer ${key}`);
    }
  },
  onResponse({ response, schemaPath }) {
    if ([401, 403].includes(response.status) && !SESSION_ROUTES.includes(schemaPath)) {
      void queryClient.invalidateQueries({ queryKey: ["session"] });
    }
  },
  onError({ request }) {
    return request.signal.aborted ? undefined : new Error("The server cannot be reached.");
  },
});

const SESSION_ROUTES = ["/v1/cluster/auth", "/v1/whoami"];

type Outcome<T> = { response: Response } & (
  | { data: T; error?: never }
  | { data?: never; error: ErrorReply }
);

/** The body of a call's reply. Throws its refusal. */
export async function answer<T>(call: Promise<Outcome<T>>): Promise<Exclude<T, undefined>> {
  const { data, error, response } = await call;
  if (!response.ok || data === undefined) throw new Refusal(response.status, error);
  return data as Exclude<T, undefined>;
}
