import { useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { answer, api } from "../api/client";
import type { LaunchPlan, LaunchRequest } from "../api/types";
import { useSettled } from "../ui/useSettled";

export interface Verdict {
  plan?: LaunchPlan; // for the request as it is now
  error: Error | null;
  lastPlan?: LaunchPlan; // for any request
  checkAgain: () => void;
}

/** What the server would do with the request. It reads the model's config, and no weights. */
export function usePlan(request: LaunchRequest | Error, isWanted: boolean): Verdict {
  const body = request instanceof Error ? undefined : request;
  const text = JSON.stringify(body ?? null);
  const isSettled = useSettled(text) === text;
  const query = useQuery({
    queryKey: ["dry run", "launch", isWanted && text],
    queryFn: async ({ signal }) => {
      const params = { query: { dry_run: true } };
      const reply = body && (await answer(api.POST("/v1/models", { params, body, signal })));
      return reply && "replicas" in reply ? reply : null;
    },
    enabled: isWanted && isSettled,
    gcTime: 0,
    refetchOnWindowFocus: false,
  });
  const plan = query.isFetching || query.error ? undefined : (query.data ?? undefined);
  const [lastPlan, setLastPlan] = useState(plan);
  if (plan && plan !== lastPlan) setLastPlan(plan);
  return {
    plan,
    error: request instanceof Error ? request : query.isFetching ? null : query.error,
    lastPlan,
    checkAgain: () => void query.refetch(),
  };
}
