import { useQuery } from "@tanstack/react-query";
import { answer, api } from "../api/client";
import { useCatalog, useInstances } from "../api/queries";
import type { Family } from "../api/types";
import { Icon } from "../ui/Icon";
import { Loaded } from "../ui/Loaded";
import { Page } from "../ui/Page";
import { LaunchForm } from "./LaunchForm";

export function LaunchPage({ name }: { name: string }) {
  const catalog = useCatalog();
  const instances = useInstances();
  const family = catalog.data?.find((each) => each.model_name.toLowerCase() === name.toLowerCase());
  const uids = instances.data?.map((each) => each.model_uid) ?? [];
  return (
    <>
      <a className="back" href="#/launch">
        <Icon name="back" /> Catalog
      </a>
      <Page title={family?.model_name ?? name} lead={family?.model_description}>
        <Loaded query={catalog}>
          {() => (
            <Loaded query={instances}>
              {() =>
                family ? (
                  <FamilyForm family={family} uids={uids} />
                ) : (
                  <LaunchForm name={name} uids={uids} />
                )
              }
            </Loaded>
          )}
        </Loaded>
      </Page>
    </>
  );
}

function FamilyForm({ family, uids }: { family: Family; uids: string[] }) {
  const name = family.model_name;
  const query = useQuery({
    queryKey: ["offers", name],
    queryFn: () => answer(api.GET("/v1/catalog/{name}/engines", { params: { path: { name } } })),
  });
  return (
    <Loaded query={query}>
      {(offers) => <LaunchForm name={name} uids={uids} offers={offers} />}
    </Loaded>
  );
}
