import type { Device, Replica } from "../api/types";
import { bytes, plural, sum } from "../words";

const TINTS = 6; // in display.css

/** As in "1 replica, 2 shards". */
export function processes(replicas: Replica[]): string {
  const shards = replicas.filter((each) => each.layers).length;
  const whole = replicas.length - shards;
  const counts = [
    (whole > 0 || !shards) && plural(whole, "replica"),
    shards > 0 && plural(shards, "shard"),
  ];
  return counts.filter(Boolean).join(", ");
}

export function DeviceMemory({ device, replicas }: { device: Device; replicas: Replica[] }) {
  const uids = [...new Set(replicas.map((each) => each.model_uid))].sort();
  const models = uids.map((uid, index) => {
    const own = replicas.filter((each) => each.model_uid === uid);
    // As placement counts it: what was promised, or what was taken if that is more.
    const held = own.map((r) => Math.max(r.reserved_bytes, r.used_bytes) / (r.gpus.length || 1));
    const name = own.length > 1 ? `${uid} (${processes(own)})` : uid;
    return { name, size: sum(held), tint: `tint-${index % TINTS}` };
  });
  const taken = device.total_bytes - device.available_bytes;
  const rest = Math.max(taken - sum(models.map((each) => each.size)), 0);
  const occupants = [...models, { name: "Other programs", size: rest, tint: "tint-other" }];
  const free = { name: "Available memory", size: device.available_bytes, tint: "tint-free" };
  const title = device.kind === "cpu" ? "CPU" : `GPU ${device.index}`;
  return (
    <section className="field" aria-label={title}>
      <div className="row apart">
        <h3>
          {title} <span className="muted">{device.name}</span>
        </h3>
        <span className="muted">
          {bytes(taken)} of {bytes(device.total_bytes)}
        </span>
      </div>
      <div className="bar tall" aria-hidden="true">
        {occupants.map(({ name, size, tint }) => (
          <span
            key={name}
            className={tint}
            title={name}
            style={{ width: `${(100 * size) / device.total_bytes}%` }}
          />
        ))}
      </div>
      <ul className="legend">
        {[...occupants, free].map(({ name, size, tint }) => (
          <li key={name}>
            <span className={`swatch ${tint}`} /> {name}{" "}
            <span className="muted">{bytes(size)}</span>
          </li>
        ))}
      </ul>
    </section>
  );
}
