import type { ReactNode } from "react";
import { Icon } from "./Icon";

interface Props {
  tone: "good" | "warning" | "error";
  title?: string;
  children?: ReactNode;
}

export function Notice({ tone, title, children }: Props) {
  return (
    <div className={`notice ${tone}`} role={tone === "error" ? "alert" : "status"}>
      <Icon name={tone === "good" ? "done" : "alert"} />
      <div>
        {title && <strong>{title}</strong>}
        {children && <div>{children}</div>}
      </div>
    </div>
  );
}

const LOG_TAIL = "\nIts log ends:\n"; // as in xinf/errors.py

/** The server's words, with the commands in them set as code. */
export function InlineMessage({ text }: { text: string }) {
  const parts = [...text.matchAll(/`([^`\n]+)`|[^`]+|`/g)];
  return parts.map((part) => (part[1] ? <code key={part.index}>{part[1]}</code> : part[0]));
}

/** The same as a paragraph, with any log that it quotes folded away. */
export function Message({ text }: { text: string }) {
  const [cause = "", ...log] = text.split(LOG_TAIL);
  return (
    <>
      <p className="message">
        <InlineMessage text={cause} />
      </p>
      {log.length > 0 && (
        <details>
          <summary>The end of its log</summary>
          <pre className="log">{log.join(LOG_TAIL)}</pre>
        </details>
      )}
    </>
  );
}

export function Failure({ error, title }: { error: Error | null; title?: string }) {
  return (
    error && (
      <Notice tone="error" title={title}>
        <Message text={error.message} />
      </Notice>
    )
  );
}
