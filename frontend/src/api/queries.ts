// What several pages read. Polling pauses while the tab is hidden.

import { useQuery } from "@tanstack/react-query";
import { answer, api } from "./client";

export const POLL_MS = 2000;

/** A LoRA adapter is listed too, but it is a part of its `parent`. */
export function useModels() {
  return useQuery({
    queryKey: ["models"],
    queryFn: async () => (await answer(api.GET("/v1/models"))).data.filter((each) => !each.parent),
    refetchInterval: POLL_MS,
  });
}

/** Unlike the models, these include launches that are under way. */
export function useInstances() {
  return useQuery({
    queryKey: ["instances"],
    queryFn: () => answer(api.GET("/v1/models/instances")),
    refetchInterval: POLL_MS,
  });
}

export function useWorkers() {
  return useQuery({
    queryKey: ["workers"],
    queryFn: () => answer(api.GET("/v1/workers")),
    refetchInterval: POLL_MS,
  });
}

export function useCatalog() {
  return useQuery({ queryKey: ["catalog"], queryFn: () => answer(api.GET("/v1/catalog")) });
}

export function useDownloads() {
  return useQuery({
    queryKey: ["downloads"],
    queryFn: async () => (await answer(api.GET("/v1/cache/models"))).list,
  });
}
