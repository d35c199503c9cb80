import { useQuery } from "@tanstack/react-query";
import { useStored } from "../stored";
import { answer, api, queryClient, Refusal, savedKey } from "./client";
import type { Caller } from "./types";

export interface Session {
  needsKey: boolean;
  caller: Caller | null; // until someone signs in
  wasRevoked?: boolean;
}

const ANYONE: Caller = { name: null, role: "admin" };

/** Polled, so it is also what notices that the server is gone, or has been locked. */
export function useSession() {
  const query = useQuery({ queryKey: ["session"], queryFn: readSession, refetchInterval: 4000 });
  const { data, error, errorUpdatedAt, dataUpdatedAt } = query;
  // A sign-out, in any tab, ends the pages at once, before one of them polls without a key.
  const isSignedOut = !useStored(savedKey) && data?.needsKey;
  const session = isSignedOut ? { ...data, caller: null } : data;
  return { session, error, isCutOff: errorUpdatedAt > dataUpdatedAt };
}

async function readSession(): Promise<Session> {
  const { auth } = await answer(api.GET("/v1/cluster/auth"));
  if (!auth) return { needsKey: false, caller: ANYONE };
  const key = savedKey.get();
  if (!key) {
    const wasRevoked = queryClient.getQueryData<Session>(["session"])?.wasRevoked;
    return { needsKey: true, caller: null, wasRevoked };
  }
  const caller = await identify(key);
  if (!caller && savedKey.get() === key) {
    savedKey.set(null);
    forgetReplies();
  }
  return { needsKey: true, caller, wasRevoked: !caller };
}

async function identify(key: string): Promise<Caller | null> {
  if (!/^[ -~]+$/.test(key)) return null; // it cannot be sent in a header
  try {
    return await answer(api.GET("/v1/whoami", { headers: { Authorization: `Bearer ${key}` } }));
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) return null;
    throw error;
  }
}

export async function signIn(key: string) {
  const caller = await identify(key);
  if (!caller) throw new Error("That key is unknown or revoked.");
  savedKey.set(key);
  queryClient.setQueryData<Session>(["session"], { needsKey: true, caller });
}

export function signOut() {
  savedKey.set(null);
  void queryClient.cancelQueries();
  queryClient.setQueryData<Session>(["session"], { needsKey: true, caller: null });
  forgetReplies();
}

/** What one key has seen is not shown to the next. */
function forgetReplies() {
  queryClient.removeQueries({ predicate: (query) => query.queryKey[0] !== "session" });
  sessionStorage.clear();
}
