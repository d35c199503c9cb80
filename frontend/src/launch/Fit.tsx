import { Refusal } from "../api/client";
import { useWorkers } from "../api/queries";
import type { LaunchPlan, PlannedReplica, Worker } from "../api/types";
import { Failure, Notice } from "../ui/Notice";
import { bytes, deviceName, sum } from "../words";
import type { Verdict } from "./usePlan";

export function Fit({ verdict: { plan, error, checkAgain } }: { verdict: Verdict }) {
  if (plan) return <Plan plan={plan} />;
  if (!error) {
    return (
      <p className="row checking" role="status">
        <span className="spinner" /> Checking whether it fits…
      </p>
    );
  }
  const isTooBig = error instanceof Refusal && error.code === "insufficient_memory";
  return (
    <>
      <Failure error={error} title={isTooBig ? "It does not fit" : "It cannot be launched"} />
      <button type="button" onClick={checkAgain}>
        Check again
      </button>
    </>
  );
}

function Plan({ plan }: { plan: LaunchPlan }) {
  const workers = useWorkers().data ?? [];
  const places = new Map<string, PlannedReplica[]>();
  for (const part of plan.replicas) {
    const place = `${deviceName(part.gpus)} of ${part.worker}`;
    places.set(place, [...(places.get(place) ?? []), part]);
  }
  return (
    <>
      {plan.evicts.length ? (
        <Notice tone="warning" title="It fits if others sleep">
          This puts {plan.evicts.join(", ")} to sleep, until the next request for each.
        </Notice>
      ) : (
        <Notice tone="good" title="It fits" />
      )}
      {[...places].map(([place, parts]) => (
        <Place key={place} place={place} parts={parts} workers={workers} />
      ))}
      <dl className="ledger">
        <dt>Engine</dt>
        <dd title={plan.engine_reason}>{plan.model_engine}</dd>
        <dt>Name</dt>
        <dd>{plan.model_uid}</dd>
      </dl>
    </>
  );
}

interface PlaceProps {
  place: string;
  parts: PlannedReplica[]; // all on the same devices
  workers: Worker[];
}

function Place({ place, parts, workers }: PlaceProps) {
  const gpus = parts[0]?.gpus ?? [];
  const devices = workers
    .find((each) => each.address === parts[0]?.worker)
    ?.devices.filter((d) => (d.kind === "cpu" ? gpus.length === 0 : gpus.includes(d.index)));
  const available = sum(devices?.map((each) => each.available_bytes) ?? []);
  const needed = sum(parts.map((each) => each.reserved_bytes));
  const kv = sum(parts.map((each) => each.kv_bytes));
  const width = (size: number) => `${(100 * size) / Math.max(available, needed)}%`;
  return (
    <div className="field">
      <p>
        Reserves <strong>{bytes(needed)}</strong>
        {devices && ` of ${bytes(available)} available`}
      </p>
      <div className="bar" aria-hidden="true">
        <span className="tint-0" style={{ width: width(needed - kv) }} />
        {kv > 0 && <span className="tint-1" style={{ width: width(kv) }} />}
      </div>
      <small>On the {place}</small>
      <dl className="ledger">
        <dt>
          <span className="swatch tint-0" /> Weights and process
        </dt>
        <dd>{bytes(needed - kv)}</dd>
        {kv > 0 && (
          <>
            <dt>
              <span className="swatch tint-1" /> KV cache
            </dt>
            <dd>{bytes(kv)}</dd>
          </>
        )}
      </dl>
    </div>
  );
}
