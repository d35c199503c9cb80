import { useRef, useState } from "react";
import { Icon } from "./Icon";

export function Copyable({ text }: { text: string }) {
  const code = useRef<HTMLElement>(null);
  const [copied, setCopied] = useState<string>();

  async function copy() {
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // Over plain HTTP, only localhost has that API. At worst the text is left selected.
      if (code.current) getSelection()?.selectAllChildren(code.current);
      if (!document.execCommand("copy")) return;
    }
    setCopied(text);
  }

  return (
    <div className="copyable">
      <pre>
        <code ref={code}>{text}</code>
      </pre>
      <button type="button" onClick={copy} onBlur={() => setCopied(undefined)}>
        <Icon name={copied === text ? "check" : "copy"} />
        <span aria-live="polite">{copied === text ? "Copied" : "Copy"}</span>
      </button>
    </div>
  );
}
