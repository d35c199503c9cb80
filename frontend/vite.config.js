import { defineConfig } from "vite";

const xinf = process.env.XINF_ENDPOINT ?? "http://127.0.0.1:9997";

export default defineConfig({
  base: "./",
  build: {
    outDir: "../xinf/web/static",
    emptyOutDir: true,
    assetsInlineLimit: 0, // the Content-Security-Policy allows no data: URL
    rolldownOptions: { checks: { moduleLevelDirective: false } }, // "use client" means nothing here
    license: { fileName: "LICENSES.md" },
  },
  // The Host header is left alone, since a server with no keys compares it with the Origin.
  server: { proxy: { "^/(v1|playground)": { target: xinf } } },
});
