import { useMutation } from "@tanstack/react-query";
import { useState } from "react";
import { signIn } from "../api/session";
import { Field } from "../ui/Field";
import { Failure, Notice } from "../ui/Notice";

export function SignIn({ wasRevoked }: { wasRevoked?: boolean }) {
  const [key, setKey] = useState("");
  const attempt = useMutation({ mutationFn: signIn });
  return (
    <form
      className="card stack sign-in"
      onSubmit={(event) => {
        event.preventDefault();
        attempt.mutate(key.trim());
      }}
    >
      <title>Sign in · xinf</title>
      <div>
        <h1>Sign in</h1>
        <p className="muted">This server needs an API key.</p>
      </div>
      {wasRevoked && attempt.isIdle && <Notice tone="warning">Your key is no longer valid.</Notice>}
      <Field
        label="API key"
        hint="It is kept in this browser until you sign out."
        isInvalid={attempt.isError}
      >
        {(control) => (
          <input
            {...control}
            type="password"
            autoComplete="current-password"
            required
            value={key}
            onChange={(event) => setKey(event.target.value)}
          />
        )}
      </Field>
      <Failure error={attempt.error} />
      <button type="submit" className="primary" disabled={attempt.isPending}>
        Sign in
      </button>
      <small>
        No key? On the server, run <code>xinf keys create NAME --role admin</code>.
      </small>
    </form>
  );
}
