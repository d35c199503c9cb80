import { useMutation } from "@tanstack/react-query";
import { useEffect, useRef } from "react";
import { answer, api, queryClient, Refusal } from "../api/client";
import type { EngineOffer, LaunchRequest } from "../api/types";
import { playgroundLink } from "../route";
import { Failure, Notice } from "../ui/Notice";
import { spareUid, toRequest, useDraft, usualUid } from "./draft";
import { Fit } from "./Fit";
import { LaunchFailure, Progress } from "./Progress";
import { Settings } from "./Settings";
import { usePlan } from "./usePlan";
import { EngineChoice, VariantChoice } from "./VariantChoice";
import { chosenOffers, isUsable } from "./variants";
import { unwatch, useProgress, useWatched, watch } from "./watched";

interface Props {
  name: string;
  uids: string[]; // that are taken
  offers?: EngineOffer[]; // if it is a catalog family
}

export function LaunchForm({ name, uids, offers }: Props) {
  const [saved, edit] = useDraft(name);
  const uid = [...useWatched()].find(([, model]) => model === name)?.[0];
  const progress = useProgress(uid).data;
  useEffect(() => {
    if (uid && progress === null) unwatch(uid);
  }, [uid, progress]);

  const outcome = useRef<HTMLElement>(null);
  const launch = useMutation({
    mutationFn: (body: LaunchRequest) =>
      answer(api.POST("/v1/models", { params: { query: { wait_ready: false } }, body })),
    onSuccess: ({ model_uid }) => {
      if (uid) unwatch(uid);
      void queryClient.resetQueries({ queryKey: ["progress", model_uid] });
      watch(model_uid, name);
      outcome.current?.focus(); // whatever had the focus is about to be locked or removed
    },
  });
  const isEditable = !uid || progress?.stage === "failed";

  const chosen = offers && chosenOffers(offers, saved);
  const hasLostEngine = chosen?.some((o) => o.model_engine === saved.model_engine && !isUsable(o));
  const draft = hasLostEngine ? { ...saved, model_engine: "" } : saved;
  const spare = spareUid(
    name,
    uids.filter((each) => each !== uid),
  );
  const request = toRequest(name, { ...draft, model_uid: draft.model_uid || spare }, chosen?.[0]);
  const verdict = usePlan(request, isEditable);
  const blamed = verdict.error instanceof Refusal ? verdict.error.param : null;

  return (
    <>
      {uid && progress?.stage === "failed" && <LaunchFailure uid={uid} progress={progress} />}
      <div className="launch">
        <form
          id="launch"
          onSubmit={(event) => {
            event.preventDefault();
            if (verdict.plan && !(request instanceof Error)) launch.mutate(request);
          }}
        >
          <fieldset className="card stack" disabled={!isEditable} aria-label="Launch settings">
            {offers && chosen?.[0] && (
              <VariantChoice offers={offers} chosen={chosen[0]} edit={edit} />
            )}
            <EngineChoice
              offers={chosen ?? verdict.lastPlan?.engines ?? []}
              value={draft.model_engine}
              edit={edit}
            />
            <Settings
              draft={draft}
              edit={edit}
              isFamily={offers !== undefined}
              usualUid={spare || usualUid(name)}
              blamed={request instanceof Error ? "options" : blamed}
            />
          </fieldset>
        </form>
        <aside ref={outcome} tabIndex={-1} className="card stack" aria-label="Outcome">
          {!uid || isEditable ? (
            <>
              <Fit verdict={verdict} />
              <Failure error={launch.error} title="The launch was refused" />
              <button
                type="submit"
                form="launch"
                className="primary"
                disabled={!verdict.plan || launch.isPending}
              >
                Launch
              </button>
            </>
          ) : progress?.stage === "ready" ? (
            <Ready uid={uid} />
          ) : (
            <>
              <h2>Launching {uid}</h2>
              <Progress uid={uid} progress={progress ?? undefined} />
              <small>It goes on if you leave this page.</small>
            </>
          )}
        </aside>
      </div>
    </>
  );
}

function Ready({ uid }: { uid: string }) {
  return (
    <>
      <Notice tone="good" title={`${uid} is ready`} />
      <a className="button primary" href={playgroundLink(uid)}>
        Try it in the playground
      </a>
      <a className="button" href="#/">
        See it running
      </a>
      <button type="button" className="quiet" onClick={() => unwatch(uid)}>
        Launch it again
      </button>
    </>
  );
}
