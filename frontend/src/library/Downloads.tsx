import { useState } from "react";
import { answer, api } from "../api/client";
import { useDownloads } from "../api/queries";
import type { CachedModel } from "../api/types";
import { ActionDialog } from "../ui/ActionDialog";
import { Empty } from "../ui/Empty";
import { Loaded } from "../ui/Loaded";
import { Section } from "../ui/Page";
import { bytes, sum, weightsName } from "../words";

export function Downloads() {
  const query = useDownloads();
  const total = sum(query.data?.map((each) => each.size_bytes) ?? []);
  return (
    <Section
      title="Downloads"
      action={total > 0 && <span className="muted">{bytes(total)} in all</span>}
    >
      <Loaded query={query}>
        {(models) =>
          models.length === 0 ? (
            <Empty icon="box" title="Nothing is downloaded">
              <p>A launch downloads its model, and keeps the files for the next one.</p>
            </Empty>
          ) : (
            <ul className="card entries">
              {models
                .toSorted((a, b) => b.size_bytes - a.size_bytes)
                .map((model) => (
                  <Entry key={`${model.worker} ${model.path}`} model={model} />
                ))}
            </ul>
          )
        }
      </Loaded>
    </Section>
  );
}

function Entry({ model }: { model: CachedModel }) {
  const [isAsking, setAsking] = useState(false);
  const query = { model_version: model.model_version, worker_ip: model.worker };
  return (
    <li aria-label={model.model_version}>
      <div>
        <strong>{model.model_version}</strong>{" "}
        {!model.is_complete && <span className="badge warning">incomplete</span>}
        <small title={model.path}>
          {weightsName(model.model_format, model.quantization)} · on {model.worker}
        </small>
      </div>
      <div className="row">
        <span className="amount">{bytes(model.size_bytes)}</span>
        <button type="button" className="quiet risky" onClick={() => setAsking(true)}>
          Delete
        </button>
      </div>
      {isAsking && (
        <ActionDialog
          title={`Delete ${model.model_version}?`}
          verb="Delete"
          isDestructive
          action={() => answer(api.DELETE("/v1/cache/models", { params: { query } }))}
          onClose={() => setAsking(false)}
        >
          <p>
            This frees {bytes(model.size_bytes)} on {model.worker}. Other programs there may share
            these files, and the next launch downloads them again.
          </p>
        </ActionDialog>
      )}
    </li>
  );
}
