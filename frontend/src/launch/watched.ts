// The launches that this tab follows, kept over a reload until each is ready or dismissed.

import { useQuery } from "@tanstack/react-query";
import { answer, api } from "../api/client";
import { Stored, useStored } from "../stored";

const saved = new Stored(sessionStorage, "xinf.launches");

/** By uid, the model whose form began it. That is `null` for a launch from elsewhere. */
type Watched = Map<string, string | null>;

function parse(text: string | null): Watched {
  return new Map(JSON.parse(text ?? "[]"));
}

export function useWatched(): Watched {
  return parse(useStored(saved));
}

export function watch(uid: string, name?: string) {
  const watched = parse(saved.get());
  saved.set(JSON.stringify([...watched.set(uid, name ?? watched.get(uid) ?? null)]));
}

export function unwatch(uid: string) {
  saved.set(JSON.stringify([...parse(saved.get())].filter(([each]) => each !== uid)));
}

/** Its data is `null` once the launch was cancelled, or the server has forgotten it. */
export function useProgress(uid: string | undefined) {
  return useQuery({
    queryKey: ["progress", uid],
    queryFn: () => (uid ? readProgress(uid) : null),
    enabled: uid !== undefined,
    refetchInterval: ({ state }) => (state.data?.stage === "failed" ? 4000 : 500),
    gcTime: 0,
  });
}

async function readProgress(uid: string) {
  const query = { model_uid: uid };
  const [instance] = await answer(api.GET("/v1/models/instances", { params: { query } }));
  if (!instance) return null;
  const progress = await answer(
    api.GET("/v1/models/{uid}/progress", { params: { path: { uid } } }),
  );
  // A model that has been up, and is now waking or recovering, has finished its launch.
  const hasBeenUp = !["CREATING", "ERROR"].includes(instance.status);
  return hasBeenUp ? { ...progress, stage: "ready" as const } : progress;
}
