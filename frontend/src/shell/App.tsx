import { useEffect, useRef } from "react";
import { refresh } from "../api/client";
import { type Session, useSession } from "../api/session";
import { ClusterPage } from "../cluster/ClusterPage";
import { KeysPage } from "../keys/KeysPage";
import { SignIn } from "../keys/SignIn";
import { CatalogPage } from "../launch/CatalogPage";
import { LaunchPage } from "../launch/LaunchPage";
import { LibraryPage } from "../library/LibraryPage";
import { useRoute } from "../route";
import { RunningPage } from "../running/RunningPage";
import { Empty } from "../ui/Empty";
import { Skeleton } from "../ui/Loaded";
import { Notice } from "../ui/Notice";
import { Boundary } from "./Boundary";
import { Header } from "./Header";

export function App() {
  const { session, error, isCutOff } = useSession();
  const { page, model } = useRoute();
  const main = useRef<HTMLElement>(null);

  useEffect(() => {
    const arrive = () => {
      window.scrollTo(0, 0);
      main.current?.focus({ preventScroll: true });
    };
    window.addEventListener("hashchange", arrive);
    return () => window.removeEventListener("hashchange", arrive);
  }, []);

  // When the server is back, what failed meanwhile is read again.
  useEffect(() => (isCutOff ? () => void refresh() : undefined), [isCutOff]);

  return (
    <>
      <Header session={session} page={page} />
      <main ref={main} tabIndex={-1}>
        {isCutOff && (
          <Notice tone="warning" title="No connection to the server">
            {error?.message} This page keeps trying, and what it shows may be out of date.
          </Notice>
        )}
        <Boundary key={`${page} ${model}`}>
          {session ? <Content session={session} /> : !isCutOff && <Skeleton />}
        </Boundary>
      </main>
    </>
  );
}

function Content({ session }: { session: Session }) {
  const { page, model } = useRoute();
  const { caller, needsKey } = session;
  if (!caller) return <SignIn wasRevoked={session.wasRevoked} />;
  const isAdmin = caller.role === "admin";
  if (page === "") return <RunningPage isAdmin={isAdmin} needsKey={needsKey} />;

  const pages = new Map([
    ["launch", model ? <LaunchPage name={model} /> : <CatalogPage />],
    ["cluster", <ClusterPage key="cluster" />],
    ["library", <LibraryPage key="library" />],
    ["keys", <KeysPage key="keys" caller={caller} needsKey={needsKey} />],
  ]);
  if (isAdmin && pages.has(page)) return pages.get(page);
  return (
    <Empty
      icon={pages.has(page) ? "key" : "search"}
      title={pages.has(page) ? "This page needs an admin key" : "There is no such page"}
    >
      <a className="button" href="#/">
        See the running models
      </a>
    </Empty>
  );
}
