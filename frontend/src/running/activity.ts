// Turns the replicas' running totals into each model's recent rates.

import { useQuery } from "@tanstack/react-query";
import { answer, api, queryClient } from "../api/client";
import type { EngineStats, ReplicaStats } from "../api/types";
import { sum } from "../words";

export const SAMPLES = 60;
const SAMPLE_MS = 1000;
const GAP_MS = 10_000; // a longer pause, as in a hidden tab, starts the charts afresh

export interface Sample {
  readPerSecond: number;
  writtenPerSecond: number;
  kvShare: number | null; // not every engine has pages to count
  running: number;
  waiting: number;
}

interface Activity {
  at: number;
  replicas: ReplicaStats[];
  samples: Map<string, Sample[]>; // by uid, the newest last
}

export function useActivity(enabled: boolean): Map<string, Sample[]> {
  const query = useQuery({
    queryKey: ["activity"],
    queryFn: async () => {
      const replicas = await answer(api.GET("/v1/stats"));
      return advance(queryClient.getQueryData<Activity>(["activity"]), replicas, performance.now());
    },
    refetchInterval: SAMPLE_MS,
    enabled,
  });
  return query.data?.samples ?? new Map();
}

function advance(old: Activity | undefined, replicas: ReplicaStats[], at: number): Activity {
  const last = old && at - old.at < GAP_MS ? old : undefined;
  if (last && at - last.at < SAMPLE_MS / 2) return last; // too short a time to give a rate
  const before = new Map(last?.replicas.map((each) => [each.replica_id, each.stats]));
  const seconds = last ? (at - last.at) / 1000 : 1;
  const samples = new Map<string, Sample[]>();
  for (const uid of new Set(replicas.map((each) => each.model_uid))) {
    // Replica by replica, so that one that comes or goes is not taken for traffic.
    const pairs = replicas.flatMap(({ model_uid, replica_id, stats }) =>
      model_uid === uid && stats ? [{ now: stats, was: before.get(replica_id) ?? stats }] : [],
    );
    const total = (name: keyof EngineStats) => sum(pairs.map(({ now }) => now[name] ?? 0));
    const rate = (name: "prompt_tokens" | "generated_tokens") =>
      sum(pairs.map(({ now, was }) => now[name] - was[name])) / seconds;
    const sample = {
      readPerSecond: rate("prompt_tokens"),
      writtenPerSecond: rate("generated_tokens"),
      kvShare: total("total_pages") ? total("used_pages") / total("total_pages") : null,
      running: total("running"),
      waiting: total("waiting"),
    };
    samples.set(uid, [...(last?.samples.get(uid) ?? []), sample].slice(-SAMPLES));
  }
  return { at, replicas, samples };
}
