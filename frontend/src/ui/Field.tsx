import { type ReactNode, useId } from "react";

interface Props {
  label: string;
  hint?: ReactNode;
  isInvalid?: boolean;
  children: (control: {
    id: string;
    "aria-describedby"?: string;
    "aria-invalid"?: boolean;
  }) => ReactNode;
}

export function Field({ label, hint, isInvalid, children }: Props) {
  const id = useId();
  const hintId = hint ? `${id}-hint` : undefined;
  return (
    <div className="field">
      <label htmlFor={id}>{label}</label>
      {children({ id, "aria-describedby": hintId, "aria-invalid": isInvalid })}
      {hint && <small id={hintId}>{hint}</small>}
    </div>
  );
}
