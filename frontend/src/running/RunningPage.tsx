import { useEffect } from "react";
import { useInstances, useModels } from "../api/queries";
import { LaunchCard } from "../launch/LaunchCard";
import { useWatched, watch } from "../launch/watched";
import { Empty } from "../ui/Empty";
import { Icon } from "../ui/Icon";
import { Loaded } from "../ui/Loaded";
import { Page } from "../ui/Page";
import { plural } from "../words";
import { useActivity } from "./activity";
import { FirstLaunch } from "./FirstLaunch";
import { ModelCard } from "./ModelCard";

export function RunningPage({ isAdmin, needsKey }: { isAdmin: boolean; needsKey: boolean }) {
  const query = useModels();
  const instances = useInstances().data;
  const watched = useWatched();
  const activity = useActivity(isAdmin && Boolean(query.data?.length));

  // Launches from elsewhere are followed too, so that one that fails does not just vanish.
  useEffect(() => {
    for (const each of isAdmin ? (instances ?? []) : []) {
      if (each.status === "CREATING") watch(each.model_uid);
    }
  }, [instances, isAdmin]);

  const launches = isAdmin ? [...watched] : [];
  const count = query.data?.length ?? 0;
  const launchButton = (
    <a className="button primary" href="#/launch">
      <Icon name="plus" />
      Launch a model
    </a>
  );
  return (
    <Page
      title="Running"
      lead={count > 0 && `${plural(count, "model")} behind one OpenAI-compatible API.`}
      action={isAdmin && count + launches.length > 0 && launchButton}
    >
      {launches.map(([uid, name]) => (
        <LaunchCard key={uid} uid={uid} name={name} />
      ))}
      <Loaded query={query}>
        {(models) => {
          if (models.length + launches.length === 0)
            return isAdmin ? <FirstLaunch /> : <NoModels />;
          return models.map((model) => (
            <ModelCard
              key={model.id}
              model={model}
              samples={activity.get(model.id) ?? []}
              isAdmin={isAdmin}
              needsKey={needsKey}
            />
          ));
        }}
      </Loaded>
    </Page>
  );
}

function NoModels() {
  return (
    <Empty icon="box" title="Nothing is running yet">
      <p>Your key can call models. Ask an admin to launch one.</p>
    </Empty>
  );
}
