import type { InputHTMLAttributes } from "react";
import { useWorkers } from "../api/queries";
import { Field } from "../ui/Field";
import { plural, TYPE_NAMES } from "../words";
import type { Draft, Edit } from "./draft";

const HUBS = { huggingface: "Hugging Face", modelscope: "ModelScope", openmind_hub: "openMind" };

interface Props {
  draft: Draft;
  edit: Edit;
  isFamily: boolean;
  usualUid: string;
  blamed: string | null; // the field that a refusal names
}

export function Settings({ draft, edit, isFamily, usualUid, blamed }: Props) {
  const workers = useWorkers().data ?? [];
  const gpus = workers.map((each) => each.devices.filter((d) => d.kind !== "cpu").length);
  const devices = Array.from({ length: Math.max(0, ...gpus) + 1 }, (_, n) =>
    n ? plural(n, "GPU") : "CPU",
  );

  const bound = (name: keyof Draft) => ({
    value: draft[name],
    onChange: (event: { target: { value: string } }) => edit({ [name]: event.target.value }),
  });
  const input = (
    name: keyof Draft,
    label: string,
    hint: string,
    attributes: InputHTMLAttributes<HTMLInputElement>,
  ) => (
    <Field label={label} hint={hint} isInvalid={blamed === name}>
      {(control) => <input {...control} {...attributes} {...bound(name)} spellCheck={false} />}
    </Field>
  );
  const select = (name: keyof Draft, label: string, options: [string, string][]) => (
    <Field label={label} isInvalid={blamed === name}>
      {(control) => (
        <select {...control} {...bound(name)}>
          <option value="">Automatic</option>
          {options.map(([value, text]) => (
            <option key={value} value={value}>
              {text}
            </option>
          ))}
        </select>
      )}
    </Field>
  );
  const whole = (min: number, placeholder: string) => ({ type: "number", min, placeholder });

  return (
    <>
      <div className="pairs">
        {input("model_uid", "Name", "What requests give as their model.", {
          placeholder: usualUid,
        })}
        {input("replica", "Replicas", "Copies that share the requests.", whole(1, "1"))}
        {input(
          "context_length",
          "Context length",
          "In tokens. Less needs less memory.",
          whole(2, "Automatic"),
        )}
        {input(
          "idle_timeout",
          "Sleep when idle",
          "After this many seconds. A request wakes it.",
          whole(1, "Never"),
        )}
      </div>
      <details>
        <summary>More settings</summary>
        <div className="stack">
          <div className="pairs">
            {select(
              "worker_ip",
              "Worker",
              workers.map((each) => [each.address, each.address]),
            )}
            {select("n_gpu", "Device", Object.entries(devices))}
            {select("download_hub", "Download from", Object.entries(HUBS))}
            {!isFamily && select("model_type", "Type", Object.entries(TYPE_NAMES))}
            {!isFamily &&
              input(
                "quantization",
                "Quantization",
                "One of several GGUF files, or int8 on a CPU.",
                {
                  placeholder: "Automatic",
                },
              )}
          </div>
          <Field
            label="Engine options"
            hint="A JSON object. The server refuses an option that it does not know."
            isInvalid={blamed === "options" || (!!blamed && draft.options.includes(`"${blamed}"`))}
          >
            {(control) => (
              <textarea
                {...control}
                {...bound("options")}
                rows={3}
                spellCheck={false}
                placeholder='{"max_num_seqs": 8}'
              />
            )}
          </Field>
        </div>
      </details>
    </>
  );
}
