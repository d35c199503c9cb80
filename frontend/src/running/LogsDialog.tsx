import { useQuery } from "@tanstack/react-query";
import { useLayoutEffect, useRef } from "react";
import { answer, api } from "../api/client";
import { POLL_MS } from "../api/queries";
import { Dialog } from "../ui/Dialog";
import { Loaded } from "../ui/Loaded";

const LINES = 500;

export function LogsDialog({ uid, onClose }: { uid: string; onClose: () => void }) {
  const params = { path: { uid }, query: { lines: LINES } };
  const query = useQuery({
    queryKey: ["logs", uid],
    queryFn: () => answer(api.GET("/v1/models/{uid}/logs", { params })),
    refetchInterval: POLL_MS,
    gcTime: 0,
  });
  return (
    <Dialog title={`Log of ${uid}`} isWide onClose={onClose}>
      <Loaded query={query}>
        {(logs) =>
          Object.keys(logs).length === 0 ? (
            <p className="muted">It has logged nothing yet.</p>
          ) : (
            Object.entries(logs).map(([worker, text]) => (
              <Log key={worker} worker={worker} text={text} />
            ))
          )
        }
      </Loaded>
    </Dialog>
  );
}

/** Follows the end, unless the reader has scrolled away from it. */
function Log({ worker, text }: { worker: string; text: string }) {
  const ref = useRef<HTMLPreElement>(null);
  const isFollowing = useRef(true);
  useLayoutEffect(() => {
    if (isFollowing.current) ref.current?.scrollTo(0, ref.current.scrollHeight);
  });
  return (
    <div className="field">
      <small>
        The last {LINES} lines on the worker at {worker}
      </small>
      <pre
        ref={ref}
        className="log"
        onScroll={({ currentTarget: log }) => {
          isFollowing.current = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
        }}
      >
        {text}
      </pre>
    </div>
  );
}
