import { useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { answer, api } from "../api/client";
import { POLL_MS } from "../api/queries";
import type { Caller, Key, NewKey } from "../api/types";
import { Empty } from "../ui/Empty";
import { Icon } from "../ui/Icon";
import { Loaded } from "../ui/Loaded";
import { Page } from "../ui/Page";
import { CreateKey, Secret } from "./CreateKey";
import { KeyEntry } from "./KeyEntry";

export function KeysPage({ caller, needsKey }: { caller: Caller; needsKey: boolean }) {
  const [isCreating, setCreating] = useState(false);
  const [created, setCreated] = useState<NewKey>();
  const query = useQuery({
    queryKey: ["keys"],
    queryFn: () => answer(api.GET("/v1/keys")),
    refetchInterval: needsKey && POLL_MS,
  });
  const isAdmin = (key: Key) => key.role === "admin" && key.revoked === null;
  const create = (
    <button type="button" className="primary" onClick={() => setCreating(true)}>
      <Icon name="plus" /> Create a key
    </button>
  );
  return (
    <Page title="Keys" lead="Who may use this server, and how much each has." action={create}>
      <Loaded query={query}>
        {(keys) =>
          keys.length === 0 ? (
            <Empty
              icon="key"
              title={needsKey ? "No keys have been created" : "This server has no keys"}
            >
              <p>
                {needsKey
                  ? "Only the key in its environment is accepted. Create one for each program."
                  : "Any program on this machine can use it. The first key locks it."}
              </p>
            </Empty>
          ) : (
            <ul className="card entries">
              {keys.map((key) => (
                <KeyEntry
                  key={key.name}
                  entry={key}
                  isOwn={key.name === caller.name}
                  isLastAdmin={isAdmin(key) && keys.filter(isAdmin).length === 1}
                />
              ))}
            </ul>
          )
        }
      </Loaded>
      {isCreating && (
        <CreateKey isFirst={!needsKey} onCreated={setCreated} onClose={() => setCreating(false)} />
      )}
      {created && !isCreating && <Secret created={created} onClose={() => setCreated(undefined)} />}
    </Page>
  );
}
