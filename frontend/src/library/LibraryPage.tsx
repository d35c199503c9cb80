import { Page } from "../ui/Page";
import { Downloads } from "./Downloads";
import { Families } from "./Families";

export function LibraryPage() {
  return (
    <Page title="Library" lead="Your own model families, and what is on the workers' disks.">
      <Families />
      <Downloads />
    </Page>
  );
}
