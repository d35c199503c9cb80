import { useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { answer, api } from "../api/client";
import { useCatalog } from "../api/queries";
import type { Family } from "../api/types";
import { launchLink } from "../route";
import { ActionDialog } from "../ui/ActionDialog";
import { Copyable } from "../ui/Copyable";
import { Dialog } from "../ui/Dialog";
import { Empty } from "../ui/Empty";
import { Icon } from "../ui/Icon";
import { Loaded } from "../ui/Loaded";
import { Section } from "../ui/Page";
import { parameters, TYPE_NAMES } from "../words";
import { AddFamily } from "./AddFamily";

const ROUTE = "/v1/model_registrations/{model_type}/{name}";

function paramsOf({ model_type, model_name }: Family) {
  return { params: { path: { model_type, name: model_name } } };
}

export function Families() {
  const [isAdding, setAdding] = useState(false);
  const add = (
    <button type="button" className="primary" onClick={() => setAdding(true)}>
      <Icon name="plus" /> Add a family
    </button>
  );
  return (
    <Section title="Custom families" action={add}>
      <Loaded query={useCatalog()}>
        {(catalog) => {
          const own = catalog.filter((each) => !each.is_builtin);
          return own.length === 0 ? (
            <Empty icon="layers" title="No custom families">
              <p>A family gives a model a name in the catalog, with its sizes and its template.</p>
            </Empty>
          ) : (
            <ul className="card entries">
              {own.map((family) => (
                <Entry key={family.model_name} family={family} />
              ))}
            </ul>
          );
        }}
      </Loaded>
      {isAdding && <AddFamily onClose={() => setAdding(false)} />}
    </Section>
  );
}

function Entry({ family }: { family: Family }) {
  const [dialog, setDialog] = useState<"json" | "remove">();
  const close = () => setDialog(undefined);
  const name = family.model_name;
  const facts = [
    TYPE_NAMES[family.model_type],
    family.sizes_in_billions.map(parameters).join(", "),
    family.model_description,
  ];
  return (
    <li aria-label={name}>
      <div>
        <strong>{name}</strong>
        <small className="blurb">{facts.filter(Boolean).join(" · ")}</small>
      </div>
      <div className="row">
        <a className="button quiet" href={launchLink(name)}>
          Launch
        </a>
        <button type="button" className="quiet" onClick={() => setDialog("json")}>
          JSON
        </button>
        <button type="button" className="quiet risky" onClick={() => setDialog("remove")}>
          Remove
        </button>
      </div>
      {dialog === "json" && <JsonDialog family={family} onClose={close} />}
      {dialog === "remove" && (
        <ActionDialog
          title={`Remove ${name}?`}
          verb="Remove"
          isDestructive
          action={() => answer(api.DELETE(ROUTE, paramsOf(family)))}
          onClose={close}
        >
          <p>It leaves the catalog. Models that were launched from it keep running.</p>
        </ActionDialog>
      )}
    </li>
  );
}

function JsonDialog({ family, onClose }: { family: Family; onClose: () => void }) {
  const query = useQuery({
    queryKey: ["family", family.model_name],
    queryFn: () => answer(api.GET(ROUTE, paramsOf(family))),
  });
  return (
    <Dialog title={family.model_name} isWide onClose={onClose}>
      <Loaded query={query}>{(json) => <Copyable text={JSON.stringify(json, null, 2)} />}</Loaded>
    </Dialog>
  );
}
