import { useEffect, useRef, useState } from "react";
import { answer, api } from "../api/client";
import type { LaunchProgress } from "../api/types";
import { LogsDialog } from "../running/LogsDialog";
import { ActionDialog } from "../ui/ActionDialog";
import { Icon } from "../ui/Icon";
import { Message, Notice } from "../ui/Notice";
import { bytes } from "../words";
import { unwatch } from "./watched";

const PHASES = [
  ["pending", "Plan"],
  ["downloading", "Download"],
  ["loading", "Load"],
] as const;

export function Progress({ uid, progress }: { uid: string; progress?: LaunchProgress }) {
  const [isAsking, setAsking] = useState(false);
  const now = Math.max(
    PHASES.findIndex(([stage]) => stage === progress?.stage),
    0,
  );
  const hasBytes = progress?.stage === "downloading" && progress.bytes_total > 0;
  const captions = [
    "Reading its files and finding room",
    hasBytes
      ? `${bytes(progress.bytes_done)} of ${bytes(progress.bytes_total)}`
      : "Listing its files",
    `Starting ${progress?.model_engine ?? "the engine"}`,
  ];
  const cancel = () => answer(api.POST("/v1/models/{uid}/cancel", { params: { path: { uid } } }));
  return (
    <>
      <ol className="phases">
        {PHASES.map(([stage, name], index) => (
          <li key={stage} aria-current={index === now ? "step" : undefined}>
            {index < now && <Icon name="done" />}
            {index >= now && <span className={index === now ? "spinner" : "ring"} />}
            {name}
          </li>
        ))}
      </ol>
      <progress aria-label={`Launch of ${uid}`} value={progress?.progress ?? 0} />
      <div className="row apart">
        <span className="muted">{captions[now]}</span>
        <button type="button" onClick={() => setAsking(true)}>
          Cancel
        </button>
      </div>
      {isAsking && (
        <ActionDialog
          title={`Cancel the launch of ${uid}?`}
          verb="Cancel the launch"
          refusal="Keep going"
          isDestructive
          action={cancel}
          onClose={() => setAsking(false)}
        >
          <p>What has been downloaded is kept for the next launch.</p>
        </ActionDialog>
      )}
    </>
  );
}

interface FailureProps {
  uid: string;
  progress: LaunchProgress;
  formLink?: string;
}

export function LaunchFailure({ uid, progress, formLink }: FailureProps) {
  const [showsLog, setShowsLog] = useState(false);
  const ref = useRef<HTMLDivElement>(null);
  useEffect(() => {
    ref.current?.scrollIntoView({ block: "nearest" });
  }, []);
  return (
    <div ref={ref} className="failure">
      <Notice tone="error" title={`The launch of ${uid} failed`}>
        <Message text={progress.error ?? "The server gave no cause."} />
        <div className="row">
          {formLink && (
            <a className="button" href={formLink}>
              Back to the form
            </a>
          )}
          <button type="button" onClick={() => setShowsLog(true)}>
            Logs
          </button>
          <button type="button" onClick={() => unwatch(uid)}>
            Dismiss
          </button>
        </div>
      </Notice>
      {showsLog && <LogsDialog uid={uid} onClose={() => setShowsLog(false)} />}
    </div>
  );
}
