import { useEffect } from "react";
import { refresh } from "../api/client";
import { launchLink } from "../route";
import { LaunchFailure, Progress } from "./Progress";
import { unwatch, useProgress } from "./watched";

/** A launch among the running models. It gives way to the model's own card. */
export function LaunchCard({ uid, name }: { uid: string; name: string | null }) {
  const progress = useProgress(uid).data;
  const isOver = progress === null || progress?.stage === "ready";
  useEffect(() => {
    if (isOver) void refresh().then(() => unwatch(uid));
  }, [isOver, uid]);

  if (!progress || isOver) return null;
  if (progress.stage === "failed") {
    const formLink = name ? launchLink(name) : undefined;
    return <LaunchFailure uid={uid} progress={progress} formLink={formLink} />;
  }
  return (
    <article className="card model" aria-label={`Launch of ${uid}`}>
      <header>
        <h2>{uid}</h2>
        <span className="badge state busy">launching</span>
      </header>
      <Progress uid={uid} progress={progress} />
    </article>
  );
}
