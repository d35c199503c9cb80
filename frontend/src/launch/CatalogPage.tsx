import { useState } from "react";
import { useCatalog, useDownloads } from "../api/queries";
import type { Family } from "../api/types";
import { launchLink } from "../route";
import { Choice } from "../ui/Choice";
import { Empty } from "../ui/Empty";
import { Icon } from "../ui/Icon";
import { Loaded } from "../ui/Loaded";
import { Page } from "../ui/Page";
import { count, formatName, parameters, TYPE_NAMES } from "../words";

const TYPES = [
  { value: "", label: "All" },
  ...Object.entries(TYPE_NAMES).map(([value, label]) => ({ value, label })),
];
const ABILITIES = ["chat", "tools", "reasoning", "vision"];
const SIZE_LIMITS = [1, 4, 9, 35, 80];

export function CatalogPage() {
  const catalog = useCatalog();
  const downloads = useDownloads().data ?? [];
  const downloaded = new Set(downloads.filter((d) => d.is_complete).map((d) => d.model_name));
  const [search, setSearch] = useState("");
  const [type, setType] = useState("");
  const [ability, setAbility] = useState("");
  const [limit, setLimit] = useState("");

  const source = sourceIn(search);
  const rank = (family: Family) =>
    4 * Number(mentions(family.model_name, search)) +
    2 * Number(downloaded.has(family.model_name)) +
    Number(!family.is_builtin);
  const found = (catalog.data ?? [])
    .filter((each) => mentions(`${each.model_name} ${each.model_description}`, search))
    .filter((each) => !type || each.model_type === type)
    .filter((each) => !ability || each.model_ability.includes(ability))
    .filter((each) => !limit || each.sizes_in_billions.some((size) => size <= Number(limit)))
    .sort((a, b) => rank(b) - rank(a));

  return (
    <Page title="Launch" lead="Nothing is downloaded until you have seen that it fits.">
      <form
        className="search"
        onSubmit={(event) => {
          event.preventDefault();
          const name = source ?? (search.trim() && found[0]?.model_name);
          if (name) location.hash = launchLink(name);
        }}
      >
        <Icon name="search" />
        <input
          type="search"
          aria-label="Search the catalog, or paste a hub id or a folder"
          placeholder="Search, or paste a hub id or a folder"
          spellCheck={false}
          autoCapitalize="off"
          value={search}
          onChange={(event) => setSearch(event.target.value)}
        />
      </form>
      <div className="row filters">
        <Choice legend="Type" look="segments" options={TYPES} value={type} onChange={setType} />
        <select aria-label="Ability" value={ability} onChange={(e) => setAbility(e.target.value)}>
          <option value="">Any ability</option>
          {ABILITIES.map((each) => (
            <option key={each}>{each}</option>
          ))}
        </select>
        <select aria-label="Size" value={limit} onChange={(e) => setLimit(e.target.value)}>
          <option value="">Any size</option>
          {SIZE_LIMITS.map((each) => (
            <option key={each} value={each}>
              Up to {each}B
            </option>
          ))}
        </select>
        <span className="muted tally" role="status">
          {catalog.data && `${count(found.length)} of ${count(catalog.data.length)}`}
        </span>
      </div>
      {source && (
        <a className="card tile" href={launchLink(source)}>
          <strong>Launch {source}</strong>
          <span className="muted">The model's own files say what it is and what it needs.</span>
        </a>
      )}
      <Loaded query={catalog}>
        {() =>
          found.length === 0 && !source ? (
            <Empty icon="search" title="No family matches">
              <p>
                Any other model launches by its hub id, like <code>openai-community/gpt2</code>, or
                by the path of its folder on the server.
              </p>
            </Empty>
          ) : (
            <div className="catalog">
              {found.map((family) => (
                <Tile
                  key={family.model_name}
                  family={family}
                  isDownloaded={downloaded.has(family.model_name)}
                />
              ))}
            </div>
          )
        }
      </Loaded>
    </Page>
  );
}

function mentions(text: string, search: string): boolean {
  const words = search.toLowerCase().split(/\s+/);
  return words.every((word) => text.toLowerCase().includes(word));
}

/** The hub id or the path that was typed, or the id in the address of a model's page. */
function sourceIn(search: string): string | undefined {
  const text = search.trim().replace(/^(["'])(.*)\1$/, "$2");
  const page = /^(?:https?:\/\/)?(?:huggingface\.co|hf\.co)\/([\w.-]+\/[\w.-]+)/.exec(text);
  return page?.[1] ?? (/^([/.~].+|[\w.-]+\/[\w.-]+)$/.test(text) ? text : undefined);
}

function Tile({ family, isDownloaded }: { family: Family; isDownloaded: boolean }) {
  const sizes = family.sizes_in_billions.map(parameters);
  const range = sizes.length > 3 ? `${sizes[0]} to ${sizes.at(-1)}` : sizes.join(", ");
  const abilities = family.model_ability.filter((each) => ABILITIES.includes(each));
  return (
    <a className="card tile" href={launchLink(family.model_name)}>
      <strong>{family.model_name}</strong>
      <span className="muted blurb">{family.model_description}</span>
      <span className="row tags">
        {isDownloaded && <span className="badge good">downloaded</span>}
        {!family.is_builtin && <span className="badge good">custom</span>}
        {(abilities.length ? abilities : [TYPE_NAMES[family.model_type].toLowerCase()]).map(
          (tag) => (
            <span key={tag} className="badge">
              {tag}
            </span>
          ),
        )}
      </span>
      <small>
        {[range, family.formats.map(formatName).join(", ")].filter(Boolean).join(" · ")}
      </small>
    </a>
  );
}
