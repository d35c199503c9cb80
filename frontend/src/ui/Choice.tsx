import { type ReactNode, useId } from "react";

export interface Option<T> {
  value: T;
  label: string;
  note?: ReactNode;
  isDisabled?: boolean;
}

interface Props<T> {
  legend: string;
  /** "segments" and "chips" fit on a line, and only "list" has room for notes. */
  look: "segments" | "chips" | "list";
  options: readonly Option<T>[];
  value: T;
  onChange: (value: T) => void;
}

/** Radio buttons, so the arrow keys work. */
export function Choice<T extends string>({ legend, look, options, value, onChange }: Props<T>) {
  const name = useId();
  return (
    <fieldset className="field">
      <legend className={look === "segments" ? "unseen" : undefined}>{legend}</legend>
      <div className={`choice ${look}`}>
        {options.map((option) => (
          <label key={option.value}>
            <input
              type="radio"
              name={name}
              checked={option.value === value}
              disabled={option.isDisabled}
              onChange={() => onChange(option.value)}
            />
            <span>{option.label}</span>
            {option.note && <small>{option.note}</small>}
          </label>
        ))}
      </div>
    </fieldset>
  );
}
