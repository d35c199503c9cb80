import type { UseQueryResult } from "@tanstack/react-query";
import { type ReactNode, useState } from "react";
import { Empty } from "./Empty";
import { Message } from "./Notice";

interface Props<T> {
  query: UseQueryResult<T>;
  children: (data: T) => ReactNode;
}

/** Old data stays up when a later poll fails, and an error stays up while the next one runs. */
export function Loaded<T>({ query, children }: Props<T>) {
  const [error, setError] = useState(query.error);
  if (query.error && query.error !== error) setError(query.error);
  if (query.data !== undefined) return children(query.data);
  if (!error) return <Skeleton />;
  return (
    <Empty icon="alert" title="This could not be loaded">
      <Message text={error.message} />
      <button type="button" onClick={() => query.refetch()}>
        Try again
      </button>
    </Empty>
  );
}

export function Skeleton() {
  return (
    <div className="card skeleton" role="status" aria-label="Loading">
      <span />
      <span />
      <span />
    </div>
  );
}
