import { useState } from "react";
import { answer, api, savedKey } from "../api/client";
import type { NewKey } from "../api/types";
import { ActionDialog } from "../ui/ActionDialog";
import { Choice } from "../ui/Choice";
import { Copyable } from "../ui/Copyable";
import { Dialog } from "../ui/Dialog";
import { Field } from "../ui/Field";
import { Notice } from "../ui/Notice";

interface Props {
  isFirst: boolean;
  onCreated: (key: NewKey) => void;
  onClose: () => void;
}

export function CreateKey({ isFirst, onCreated, onClose }: Props) {
  const [name, setName] = useState("");
  // A first key of the other role would lock its maker out of this page.
  const [role, setRole] = useState<NewKey["role"]>(isFirst ? "admin" : "inference");
  const roles = [
    {
      value: "inference",
      label: "Inference",
      note: "Calls and lists models.",
      isDisabled: isFirst,
    },
    { value: "admin", label: "Admin", note: "Also launches and stops them, and manages keys." },
  ] as const;

  async function create() {
    const key = await answer(api.POST("/v1/keys", { body: { name: name.trim(), role } }));
    if (isFirst) savedKey.set(key.secret);
    onCreated(key);
  }

  return (
    <ActionDialog title="Create a key" verb="Create" action={create} onClose={onClose}>
      {isFirst && (
        <Notice tone="warning" title="The first key locks the server">
          From then on every request needs a key. This one is an admin key, and you stay signed in
          with it.
        </Notice>
      )}
      <Field label="Name" hint="Letters, digits and _.@-">
        {(control) => (
          <input
            {...control}
            required
            maxLength={64}
            autoComplete="off"
            spellCheck={false}
            value={name}
            onChange={(event) => setName(event.target.value)}
          />
        )}
      </Field>
      <Choice legend="Role" look="list" options={roles} value={role} onChange={setRole} />
    </ActionDialog>
  );
}

export function Secret({ created, onClose }: { created: NewKey; onClose: () => void }) {
  return (
    <Dialog title={`The key ${created.name}`} onClose={onClose}>
      <p>Copy it now. The server keeps only its hash, and cannot show it again.</p>
      <Copyable text={created.secret} />
      <div className="row end">
        <button type="button" className="primary" onClick={onClose}>
          Done
        </button>
      </div>
    </Dialog>
  );
}
