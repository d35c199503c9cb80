import { useQuery } from "@tanstack/react-query";
import { useRef, useState } from "react";
import { answer, api } from "../api/client";
import { ActionDialog } from "../ui/ActionDialog";
import { Field } from "../ui/Field";
import { Failure, Notice } from "../ui/Notice";
import { useSettled } from "../ui/useSettled";
import { TYPE_NAMES } from "../words";
import { readText } from "./readText";

const EXAMPLE = `{
  "version": 2,
  "model_name": "my-model",
  "model_lang": ["en"],
  "model_ability": ["generate", "chat"],
  "model_specs": [
    {
      "model_format": "pytorch",
      "model_size_in_billions": "0_135",
      "quantization": "none",
      "model_id": "HuggingFaceTB/SmolLM2-135M-Instruct"
    }
  ]
}`;

function register(model: string, dry_run: boolean) {
  return answer(api.POST("/v1/catalog", { params: { query: { dry_run } }, body: { model } }));
}

export function AddFamily({ onClose }: { onClose: () => void }) {
  const [text, setText] = useState("");
  const [fileError, setFileError] = useState<Error | null>(null);
  const picker = useRef<HTMLInputElement>(null);
  const isBlank = text.trim() === "";
  const check = useQuery({
    queryKey: ["dry run", "family", text],
    queryFn: () => register(text, true),
    enabled: useSettled(text) === text && !isBlank,
    gcTime: 0,
    refetchOnWindowFocus: false,
  });
  const error = fileError ?? check.error;
  const found = error ? undefined : check.data;

  function change(next: string) {
    setText(next);
    setFileError(null);
  }

  return (
    <ActionDialog
      title="Add a family"
      verb="Add"
      isWide
      isBlocked={!found}
      action={() => register(text, false)}
      onClose={onClose}
    >
      <Field
        label="Family JSON"
        hint="One family or an array of them, in Xinference's format."
        isInvalid={error !== null}
      >
        {(control) => (
          <textarea
            {...control}
            rows={14}
            spellCheck={false}
            value={text}
            onChange={(event) => change(event.target.value)}
          />
        )}
      </Field>
      <div className="row">
        <button type="button" onClick={() => picker.current?.click()}>
          Choose a file
        </button>
        {isBlank && (
          <button type="button" onClick={() => change(EXAMPLE)}>
            Start from an example
          </button>
        )}
        <input
          ref={picker}
          type="file"
          accept=".json,application/json"
          hidden
          onChange={({ target }) => {
            if (target.files?.[0]) readText(target.files[0]).then(change, setFileError);
            target.value = ""; // so that the same file can be chosen again, once it is fixed
          }}
        />
      </div>
      <div className="verdict">
        <Failure error={error} />
        {found && (
          <Notice tone={found.left_out.length ? "warning" : "good"}>
            Valid:{" "}
            {found.families
              .map((each) => `${each.model_name} (${TYPE_NAMES[each.model_type].toLowerCase()})`)
              .join(", ")}
            .{found.left_out.length > 0 && ` xinf does not use ${found.left_out.join(", ")}.`}
          </Notice>
        )}
        {!isBlank && !error && !found && (
          <p className="row muted">
            <span className="spinner" /> Checking…
          </p>
        )}
      </div>
    </ActionDialog>
  );
}
