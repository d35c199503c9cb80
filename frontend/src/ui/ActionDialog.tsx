import { useMutation } from "@tanstack/react-query";
import type { ReactNode } from "react";
import { Dialog } from "./Dialog";
import { Failure } from "./Notice";

interface Props {
  title: string;
  verb: string; // on the button that does it
  refusal?: string; // on the one that does not
  isDestructive?: boolean;
  isWide?: boolean;
  isBlocked?: boolean;
  action: () => Promise<unknown>;
  onClose: () => void;
  children: ReactNode;
}

/** Asks before it acts. It closes when the action is done, and stays to show a refusal. */
export function ActionDialog(props: Props) {
  const { title, verb, isDestructive, isWide, isBlocked, action, onClose, children } = props;
  const doing = useMutation({ mutationFn: action });
  return (
    <Dialog title={title} isWide={isWide} onClose={onClose}>
      <form
        className="stack"
        onSubmit={(event) => {
          event.preventDefault();
          doing.mutate(undefined, { onSuccess: onClose });
        }}
      >
        {children}
        <Failure error={doing.error} />
        <div className="row end">
          <button type="button" onClick={onClose}>
            {props.refusal ?? "Cancel"}
          </button>
          <button
            type="submit"
            className={isDestructive ? "danger" : "primary"}
            disabled={isBlocked || doing.isPending}
          >
            {doing.isPending && <span className="spinner" />}
            {verb}
          </button>
        </div>
      </form>
    </Dialog>
  );
}
