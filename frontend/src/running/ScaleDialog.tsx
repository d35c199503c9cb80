import { useState } from "react";
import { answer, api } from "../api/client";
import type { Model } from "../api/types";
import { ActionDialog } from "../ui/ActionDialog";
import { Field } from "../ui/Field";

export function ScaleDialog({ model, onClose }: { model: Model; onClose: () => void }) {
  const [replicas, setReplicas] = useState(String(model.replica));
  const verb = model.state === "failed" ? "Retry" : "Scale"; // any scale gives it another chance
  const scale = () =>
    answer(
      api.POST("/v1/models/{uid}/scale", {
        params: { path: { uid: model.id }, query: { wait_ready: false } },
        body: { replica: Number(replicas) },
      }),
    );
  return (
    <ActionDialog title={`${verb} ${model.id}`} verb={verb} action={scale} onClose={onClose}>
      <Field
        label="Replicas"
        hint="It keeps serving. A surplus replica finishes its requests first."
      >
        {(control) => (
          <input
            {...control}
            type="number"
            min={1}
            required
            value={replicas}
            onChange={(event) => setReplicas(event.target.value)}
          />
        )}
      </Field>
    </ActionDialog>
  );
}
