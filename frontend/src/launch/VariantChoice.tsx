import type { EngineOffer } from "../api/types";
import { Choice } from "../ui/Choice";
import { Field } from "../ui/Field";
import { InlineMessage } from "../ui/Notice";
import { billions, formatName, parameters, sentence } from "../words";
import type { Edit } from "./draft";
import { groupBy, isUsable, sizeOf, weightsOf } from "./variants";

interface Props {
  offers: EngineOffer[];
  chosen: EngineOffer;
  edit: Edit;
}

export function VariantChoice({ offers, chosen, edit }: Props) {
  const sizes = groupBy(offers, sizeOf).sort(([a], [b]) => billions(a) - billions(b));
  const sized = offers.filter((each) => sizeOf(each) === sizeOf(chosen));
  const weights = groupBy(sized, weightsOf);
  return (
    <>
      {sizeOf(chosen) && (
        <Choice
          legend="Size"
          look="chips"
          options={sizes.map(([size, group]) => ({
            value: size,
            label: parameters(size),
            isDisabled: !group.some(isUsable),
          }))}
          value={sizeOf(chosen)}
          onChange={(size) => edit({ size })}
        />
      )}
      <Field label="Format and quantization">
        {(control) => (
          <select
            {...control}
            value={weightsOf(chosen)}
            onChange={(event) => edit({ size: sizeOf(chosen), weights: event.target.value })}
          >
            {weights.map(([name, group]) => (
              <option key={name} value={name} disabled={!group.some(isUsable)}>
                {name}
                {group.some(isUsable) ? "" : " (unavailable)"}
              </option>
            ))}
          </select>
        )}
      </Field>
      <Unavailable offers={offers} />
    </>
  );
}

/** For each format that has a variant that nothing can run, what each engine has against it. */
function Unavailable({ offers }: { offers: EngineOffer[] }) {
  const stuck = groupBy(offers, (each) => `${sizeOf(each)} ${weightsOf(each)}`)
    .filter(([, group]) => !group.some(isUsable))
    .flatMap(([, group]) => group);
  if (stuck.length === 0) return null;
  return (
    <details className="reasons">
      <summary>Why are some unavailable?</summary>
      {groupBy(stuck, (each) => formatName(each.model_format)).map(([format, group]) => (
        <div key={format}>
          <strong>{format}</strong>
          <ul>
            {groupBy(group, (each) => `${each.model_engine}: ${each.problem}.`).map(([reason]) => (
              <li key={reason}>
                <InlineMessage text={reason} />
              </li>
            ))}
          </ul>
        </div>
      ))}
    </details>
  );
}

interface EngineProps {
  offers: EngineOffer[]; // for one variant
  value: string;
  edit: Edit;
}

export function EngineChoice({ offers, value, edit }: EngineProps) {
  const engines = [...offers.filter(isUsable), ...offers.filter((each) => !isUsable(each))];
  return (
    <Choice
      legend="Engine"
      look="list"
      options={[
        { value: "", label: "Automatic", note: "The best one that can run it here." },
        ...engines.map(({ model_engine, problem }) => ({
          value: model_engine,
          label: model_engine,
          note: problem && <InlineMessage text={sentence(problem)} />,
          isDisabled: problem !== null,
        })),
      ]}
      value={value}
      onChange={(model_engine) => edit({ model_engine })}
    />
  );
}
