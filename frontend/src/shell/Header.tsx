import { type Session, signOut } from "../api/session";
import { Icon } from "../ui/Icon";
import logo from "./logo.svg";
import { ThemeButton } from "./ThemeButton";

const PAGES = [
  ["", "Running"],
  ["launch", "Launch"],
  ["cluster", "Cluster"],
  ["library", "Library"],
  ["keys", "Keys"],
] as const;

export function Header({ session, page }: { session?: Session; page: string }) {
  const caller = session?.caller;
  return (
    <header className="top">
      <div>
        <a className="wordmark" href="#/">
          <img src={logo} alt="" width={24} height={24} />
          xinf
        </a>
        {caller?.role === "admin" && (
          <nav aria-label="Pages">
            {PAGES.map(([path, name]) => (
              <a key={path} href={`#/${path}`} aria-current={path === page ? "page" : undefined}>
                {name}
              </a>
            ))}
          </nav>
        )}
        <div className="account">
          {caller?.name && (
            <>
              <span className="who" title={`Signed in with the ${caller.role} key ${caller.name}`}>
                <Icon name="key" />
                <span>{caller.name}</span>
              </span>
              <button type="button" className="quiet" onClick={signOut}>
                Sign out
              </button>
            </>
          )}
          <ThemeButton />
        </div>
      </div>
    </header>
  );
}
