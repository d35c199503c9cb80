import { useState } from "react";
import { answer, api } from "../api/client";
import { signOut } from "../api/session";
import type { Key } from "../api/types";
import { ActionDialog } from "../ui/ActionDialog";
import { Notice } from "../ui/Notice";
import { count, date } from "../words";

const OPERATOR = "XINF_API_KEY"; // the server's environment holds it, so it cannot be revoked here

interface Props {
  entry: Key;
  isOwn: boolean;
  isLastAdmin: boolean;
}

export function KeyEntry({ entry, isOwn, isLastAdmin }: Props) {
  const [isAsking, setAsking] = useState(false);
  const { name, revoked } = entry;
  const usage = {
    Requests: entry.requests,
    "Tokens in": entry.prompt_tokens,
    "Tokens out": entry.completion_tokens,
  };

  async function revoke() {
    await answer(api.DELETE("/v1/keys/{name}", { params: { path: { name } } }));
    if (isOwn) signOut();
  }

  return (
    <li className="key" aria-label={name}>
      <div>
        <div className="row">
          <strong className={revoked === null ? undefined : "muted"}>{name}</strong>
          <span className="badge">{entry.role}</span>
          {isOwn && <span className="badge good">you</span>}
          {revoked !== null && <span className="badge error">revoked</span>}
        </div>
        <small>
          {name === OPERATOR ? "Set in the server's environment" : `Created ${date(entry.created)}`}
          {revoked !== null && ` · revoked ${date(revoked)}`}
        </small>
      </div>
      <dl className="facts">
        {Object.entries(usage).map(([label, value]) => (
          <div key={label}>
            <dt>{label}</dt>
            <dd>{count(value)}</dd>
          </div>
        ))}
      </dl>
      {revoked === null && name !== OPERATOR && (
        <button type="button" className="quiet risky" onClick={() => setAsking(true)}>
          Revoke
        </button>
      )}
      {isAsking && (
        <ActionDialog
          title={`Revoke ${name}?`}
          verb="Revoke"
          isDestructive
          action={revoke}
          onClose={() => setAsking(false)}
        >
          <p>It stops working at once, for good. {isOwn && "You are signed in with it."}</p>
          {isLastAdmin && (
            <Notice tone="warning" title="This is the last admin key listed here">
              The server stays locked. To make another, run <code>xinf keys create</code> on it.
            </Notice>
          )}
        </ActionDialog>
      )}
    </li>
  );
}
