import { useState } from "react";
import { answer, api } from "../api/client";
import type { Model } from "../api/types";
import { playgroundLink } from "../route";
import { ActionDialog } from "../ui/ActionDialog";
import { Icon } from "../ui/Icon";
import { Message, Notice } from "../ui/Notice";
import { bytes, count, deviceName, parameters, plural, sum, weightsName } from "../words";
import type { Sample } from "./activity";
import { Charts } from "./Charts";
import { CodeDialog } from "./CodeDialog";
import { LogsDialog } from "./LogsDialog";
import { ScaleDialog } from "./ScaleDialog";

const TONES: Record<Model["state"], string> = {
  ready: "good",
  sleeping: "",
  launching: "busy",
  waking: "busy",
  recovering: "warning",
  degraded: "warning",
  failed: "error",
};

interface Props {
  model: Model;
  samples: Sample[];
  isAdmin: boolean;
  needsKey: boolean;
}

export function ModelCard({ model, samples, isAdmin, needsKey }: Props) {
  const [dialog, setDialog] = useState<"code" | "logs" | "scale" | "stop">();
  const close = () => setDialog(undefined);
  const uid = model.id;
  return (
    <article className="card model" aria-label={uid}>
      <header>
        <h2>{uid}</h2>
        <span className={`badge state ${TONES[model.state]}`}>{model.state}</span>
        <p className="muted">{summary(model)}</p>
      </header>
      {model.error && (
        <Notice tone={model.state === "failed" ? "error" : "warning"}>
          <Message text={model.error} />
        </Notice>
      )}
      <div className="figures">
        <Facts model={model} />
        {model.state === "sleeping" ? (
          <p className="asleep">Its memory is free. The next request wakes it.</p>
        ) : (
          isAdmin && <Charts model={model} samples={samples} />
        )}
      </div>
      <Adapters model={model} />
      <footer className="row">
        <a className="button" href={playgroundLink(uid)}>
          <Icon name="chat" /> Playground
        </a>
        <button type="button" onClick={() => setDialog("code")}>
          <Icon name="code" /> Code
        </button>
        {isAdmin && (
          <div className="row manage">
            <button type="button" className="quiet" onClick={() => setDialog("logs")}>
              <Icon name="lines" /> Logs
            </button>
            <button type="button" className="quiet" onClick={() => setDialog("scale")}>
              <Icon name="layers" /> {model.state === "failed" ? "Retry" : "Scale"}
            </button>
            <button type="button" className="quiet risky" onClick={() => setDialog("stop")}>
              <Icon name="stop" /> Stop
            </button>
          </div>
        )}
      </footer>
      {dialog === "code" && <CodeDialog model={model} needsKey={needsKey} onClose={close} />}
      {dialog === "logs" && <LogsDialog uid={uid} onClose={close} />}
      {dialog === "scale" && <ScaleDialog model={model} onClose={close} />}
      {dialog === "stop" && (
        <ActionDialog
          title={`Stop ${uid}?`}
          verb="Stop"
          isDestructive
          action={() => answer(api.DELETE("/v1/models/{uid}", { params: { path: { uid } } }))}
          onClose={close}
        >
          <p>Its requests end now, and its memory is freed. Its downloaded files are kept.</p>
        </ActionDialog>
      )}
    </article>
  );
}

function summary(model: Model): string {
  return [
    model.model_name !== model.id && model.model_name,
    model.model_ability.join(", "),
    model.model_size_in_billions && parameters(model.model_size_in_billions),
    weightsName(model.model_format, model.quantization),
    model.model_type !== "audio" && `${count(model.context_length)} tokens`,
    model.shards > 1 && plural(model.shards, "shard"),
    model.restarts > 0 && plural(model.restarts, "restart"),
  ]
    .filter(Boolean)
    .join(" · ");
}

function Adapters({ model }: { model: Model }) {
  const ids = Object.keys(model.adapters).map((name) => `${model.id}:${name}`);
  if (ids.length === 0) return null;
  return (
    <p className="row">
      <span className="muted">Adapters</span>
      {ids.map((id) => (
        <a key={id} href={playgroundLink(id)}>
          {id}
        </a>
      ))}
    </p>
  );
}

function Facts({ model }: { model: Model }) {
  const { replicas } = model;
  const ready = replicas.filter((each) => each.stage === "ready" && each.rank === 0).length;
  const devices = [...new Set(replicas.map((each) => deviceName(each.gpus)))];
  const used = sum(replicas.map((each) => each.used_bytes));
  const reserved = sum(replicas.map((each) => each.reserved_bytes));
  return (
    <dl className="facts">
      <div>
        <dt>Replicas</dt>
        <dd>
          {ready} of {model.replica}
        </dd>
      </div>
      <div>
        <dt>Device</dt>
        <dd>{devices.join("; ") || "–"}</dd>
      </div>
      <div>
        <dt>Memory</dt>
        <dd>
          {used ? bytes(used) : "–"}
          {reserved > 0 && <small>{bytes(reserved)} reserved</small>}
        </dd>
      </div>
      <div>
        <dt>Engine</dt>
        <dd title={model.engine_summary}>{model.model_engine}</dd>
      </div>
    </dl>
  );
}
