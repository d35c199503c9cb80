import { useState } from "react";
import { ROOT } from "../api/client";
import type { Model } from "../api/types";
import { Choice } from "../ui/Choice";
import { Copyable } from "../ui/Copyable";
import { Dialog } from "../ui/Dialog";
import { snippets, type Tool } from "./snippets";

const TOOLS = [
  { value: "curl", label: "curl" },
  { value: "openai", label: "openai SDK" },
  { value: "xinf", label: "xinf" },
] as const;

interface Props {
  model: Model;
  needsKey: boolean;
  onClose: () => void;
}

export function CodeDialog({ model, needsKey, onClose }: Props) {
  const [tool, setTool] = useState<Tool>("curl");
  return (
    <Dialog title={`Call ${model.id}`} isWide onClose={onClose}>
      <Choice legend="Tool" look="segments" options={TOOLS} value={tool} onChange={setTool} />
      <Copyable text={snippets(model, ROOT, needsKey)[tool]} />
      {needsKey && (
        <p className="muted">
          First put your key in the environment variable <code>XINF_API_KEY</code>.
        </p>
      )}
    </Dialog>
  );
}
