import { useLayoutEffect } from "react";
import { Stored, useStored } from "../stored";
import { Icon } from "../ui/Icon";

/** "light" or "dark", and absent to follow the system. The playground reads it too. */
const savedTheme = new Stored(localStorage, "xinf.theme");

export function ThemeButton() {
  const theme = useStored(savedTheme);
  useLayoutEffect(() => {
    document.documentElement.dataset.theme = theme ?? "system";
  }, [theme]);

  function toggle() {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (theme ?? system) === "dark" ? "light" : "dark";
    savedTheme.set(next === system ? null : next);
  }

  const label = "Switch between light and dark";
  return (
    <button type="button" className="quiet icon" aria-label={label} title={label} onClick={toggle}>
      <Icon name="contrast" />
    </button>
  );
}
