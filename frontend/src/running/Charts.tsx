import type { Model } from "../api/types";
import { count } from "../words";
import { SAMPLES, type Sample } from "./activity";

export function Charts({ model, samples }: { model: Model; samples: Sample[] }) {
  const writes = ["LLM", "audio"].includes(model.model_type);
  const rates = samples.map((each) => (writes ? each.writtenPerSecond : each.readPerSecond));
  const last = samples.at(-1);
  const waiting = last?.waiting ? `, ${count(last.waiting)} waiting` : "";
  return (
    <div className="charts">
      <Chart label="Tokens per second" values={rates} floor={10} write={count} />
      {last?.kvShare != null ? (
        <Chart
          label="KV cache in use"
          values={samples.map((each) => 100 * (each.kvShare ?? 0))}
          floor={10}
          write={(percent) => `${percent.toFixed(percent > 0 && percent < 10 ? 1 : 0)}%`}
        />
      ) : (
        <Chart
          label="Requests"
          values={samples.map((each) => each.running)}
          floor={4}
          write={(running) => count(running) + waiting}
        />
      )}
    </div>
  );
}

interface Props {
  label: string;
  values: number[];
  floor: number; // the least that the chart's height stands for, so that noise stays small
  write: (value: number) => string;
}

function Chart({ label, values, floor, write }: Props) {
  const [width, height] = [SAMPLES - 1, 32];
  const top = Math.max(floor, ...values);
  const start = SAMPLES - values.length;
  const line = values.map((value, i) => `${start + i},${height - ((height - 2) * value) / top}`);
  const last = values.at(-1);
  return (
    <figure className="chart">
      <figcaption>
        <span>{label}</span>
        <strong>{last === undefined ? "–" : write(last)}</strong>
      </figcaption>
      <svg viewBox={`0 0 ${width} ${height + 1}`} preserveAspectRatio="none" aria-hidden="true">
        <line x2={width} y1={height} y2={height} />
        {line.length > 1 && (
          <>
            <polygon points={`${start},${height} ${line.join(" ")} ${width},${height}`} />
            <polyline points={line.join(" ")} />
          </>
        )}
      </svg>
    </figure>
  );
}
