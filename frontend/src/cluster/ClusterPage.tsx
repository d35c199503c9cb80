import { ROOT } from "../api/client";
import { useWorkers } from "../api/queries";
import type { Worker } from "../api/types";
import { Copyable } from "../ui/Copyable";
import { Empty } from "../ui/Empty";
import { Loaded } from "../ui/Loaded";
import { InlineMessage } from "../ui/Notice";
import { Page } from "../ui/Page";
import { sentence } from "../words";
import { DeviceMemory, processes } from "./DeviceMemory";

export function ClusterPage() {
  return (
    <Page title="Cluster" lead="The workers, and what occupies each device's memory.">
      <Loaded query={useWorkers()}>
        {(workers) =>
          workers.length === 0 ? (
            <Empty icon="server" title="No worker has joined">
              <p>
                Models run on workers. Start one with this server's <code>XINF_CLUSTER_KEY</code>:
              </p>
              <Copyable text={`xinf worker --endpoint '${ROOT}'`} />
            </Empty>
          ) : (
            workers.map((worker) => (
              <WorkerCard
                key={worker.address}
                worker={worker}
                neighbours={workers.filter((each) => each.host === worker.host)}
              />
            ))
          )
        }
      </Loaded>
    </Page>
  );
}

/** `neighbours` are all the workers of its host, which share the devices. */
function WorkerCard({ worker, neighbours }: { worker: Worker; neighbours: Worker[] }) {
  const replicas = neighbours.flatMap((each) => each.replicas);
  const isUnified = worker.devices.some((each) => each.kind === "mps");
  return (
    <article className="card model" aria-label={worker.address}>
      <header>
        <h2>{worker.address}</h2>
        <span className="badge state good">live</span>
        <p className="muted">
          {worker.host} · {processes(worker.replicas)}
        </p>
      </header>
      {worker.devices.map((device) => (
        <DeviceMemory
          key={`${device.kind}:${device.index}`}
          device={device}
          replicas={replicas.filter(
            ({ gpus }) =>
              isUnified || (device.kind === "cpu" ? !gpus.length : gpus.includes(device.index)),
          )}
        />
      ))}
      <footer>
        <dl className="engines">
          {worker.engines.map(({ name, version, problem }) => (
            <div key={name} className={problem ? "muted" : undefined}>
              <dt>
                <span className={`swatch round ${problem ? "tint-free" : "tint-0"}`} /> {name}
              </dt>
              <dd>{problem ? <InlineMessage text={sentence(problem)} /> : version}</dd>
            </div>
          ))}
        </dl>
      </footer>
    </article>
  );
}
