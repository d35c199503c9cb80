import { launchLink } from "../route";
import { Empty } from "../ui/Empty";

// Catalog families whose default size runs on any CPU.
const STARTERS = [
  ["smollm2-instruct", "Chat", "A small assistant"],
  ["all-MiniLM-L6-v2", "Embed", "Vectors for search"],
  ["whisper-tiny", "Transcribe", "Speech to text"],
] as const;

export function FirstLaunch() {
  return (
    <Empty icon="box" title="Nothing is running yet">
      <p>Pick a model, see whether it fits, and launch it. These three run on any CPU.</p>
      <div className="starters">
        {STARTERS.map(([name, task, purpose]) => (
          <a key={name} className="card tile" href={launchLink(name)}>
            <strong>{task}</strong>
            <span className="muted">{purpose}</span>
            <code>{name}</code>
          </a>
        ))}
      </div>
      <a className="button primary" href="#/launch">
        Browse the catalog
      </a>
    </Empty>
  );
}
