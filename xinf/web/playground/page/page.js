// The page around Gradio: the theme and the key, both shared with the console, and the start.
(() => {
  const KEY = "xinf.key";
  const THEME = "xinf.theme";
  // Addresses are relative, as the console's are, for a proxy that serves both under a path.
  const ROOT = new URL(".", location.href).href.replace(/\/$/, "");
  const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
  const plainFetch = window.fetch.bind(window);
  const element = (id) => document.getElementById(id);

  function isDark() {
    const chosen = localStorage.getItem(THEME);
    return chosen ? chosen === "dark" : systemIsDark.matches;
  }

  function applyTheme() {
    document.documentElement.dataset.theme = isDark() ? "dark" : "light";
    element("x-theme")?.setAttribute("aria-pressed", isDark());
    if (document.body && document.body.classList.contains("dark") !== isDark()) {
      document.body.classList.toggle("dark");
    }
  }

  function show(screen) {
    for (const id of ["x-loading", "x-failure", "x-sign-in", "x-app"]) {
      element(id).hidden = id !== screen;
    }
  }

  function fetchWith(key, resource, options = {}) {
    const headers = new Headers(options.headers ?? resource.headers);
    if (key) headers.set("Authorization", `Bearer ${key}`);
    return plainFetch(resource, { ...options, headers });
  }

  // Resolves once a key that the server accepts is stored. Callers that overlap share one form.
  let signingIn = null;
  function signIn(complaint) {
    signingIn ??= new Promise((resolve) => {
      const form = element("x-sign-in").querySelector("form");
      const problem = form.querySelector(".x-problem");
      const before = element("x-app").hidden ? "x-loading" : "x-app";
      const complain = (text) => Object.assign(problem, { textContent: text, hidden: !text });
      form.onsubmit = async (event) => {
        event.preventDefault();
        const key = element("x-key").value.trim();
        const reply = await fetchWith(key, "../v1/models").catch(() => null);
        if (!reply) return complain("The server does not answer.");
        if (reply.status === 401) return complain("That key is unknown or revoked.");
        localStorage.setItem(KEY, key);
        form.reset();
        element("x-sign-out").hidden = false;
        signingIn = null;
        show(before);
        resolve();
      };
      complain(complaint);
      element("x-sign-out").hidden = true;
      show("x-sign-in");
      element("x-key").focus();
    });
    return signingIn;
  }

  // Gradio's client knows nothing of keys, so its requests get theirs here.
  async function fetchAsVisitor(resource, options) {
    const url = new URL(resource.url ?? resource, location.href);
    if (!url.href.startsWith(`${ROOT}/`)) return plainFetch(resource, options);
    for (;;) {
      const key = localStorage.getItem(KEY);
      const reply = await fetchWith(key, resource, options);
      if (reply.ok && url.pathname.endsWith("/queue/data")) return joinLateFrames(reply);
      if (reply.status !== 401) return reply;
      await signIn(key ? "The saved key is unknown or revoked." : "");
    }
  }

  async function json(request) {
    const reply = await request;
    const body = await reply.json();
    if (!reply.ok) throw new Error(body.detail);
    return body;
  }

  function load(tag, properties) {
    return new Promise((onload, reject) => {
      const onerror = () => reject(new Error("One of its files did not load."));
      document.head.append(Object.assign(document.createElement(tag), properties, { onload, onerror }));
    });
  }

  function appears(parent, selector) {
    return new Promise((resolve) => {
      const check = () => parent.querySelector(selector) && resolve(observer.disconnect());
      const observer = new MutationObserver(check);
      observer.observe(parent, { childList: true, subtree: true });
      check();
    });
  }

  // Gradio labels a message with its source, which here is markup, and puts a nameless button
  // inside the one that unfolds reasoning. Its send button is labelled with another word.
  function mendLabels(app) {
    const mend = () => {
      const mislabelled = ".message > [aria-label], .x-message .input-row > .padded-button[aria-label]";
      for (const each of app.querySelectorAll(mislabelled)) each.removeAttribute("aria-label");
      for (const each of app.querySelectorAll(".thought-group .arrow:not([inert])")) each.inert = true;
    };
    const changes = { childList: true, subtree: true, attributeFilter: ["aria-label"] };
    new MutationObserver(mend).observe(app, changes);
  }

  // Send and Stop replace each other, which would drop the keyboard's focus.
  function keepFocus({ target }) {
    target.closest(".submit-button, .stop-button")?.closest(".x-message").querySelector("textarea").focus();
  }

  async function start() {
    const { auth } = await json(plainFetch("../v1/cluster/auth"));
    if (auth && !localStorage.getItem(KEY)) await signIn("");
    element("x-sign-out").hidden = !auth;
    const { config, script, stylesheet } = await json(fetchAsVisitor("start"));

    window.fetch = fetchAsVisitor;
    window.__gradio_mode__ = "app";
    window.gradio_config = { ...config, root: ROOT, current_page: "" };
    window.gradio_api_info = { named_endpoints: {}, unnamed_endpoints: {} };
    const app = document.createElement("gradio-app");
    app.setAttribute("embed", "false");
    app.setAttribute("eager", "true");
    mendLabels(app);
    app.addEventListener("click", keepFocus);
    element("x-app").append(app);
    await load("link", { rel: "stylesheet", href: stylesheet });
    await load("script", { type: "module", src: script });
    // The first list of models may change the tab, which would undo a choice made before it came.
    await appears(app, ".x-picker, .x-empty, .x-problem, .toast-body");
    if (!signingIn) show("x-app");
  }

  applyTheme();
  systemIsDark.addEventListener("change", applyTheme);
  addEventListener("storage", applyTheme);
  addEventListener("DOMContentLoaded", () => {
    applyTheme();
    // Gradio sets this class from the system's theme alone.
    new MutationObserver(applyTheme).observe(document.body, { attributeFilter: ["class"] });
    element("x-theme").onclick = () => {
      localStorage.setItem(THEME, isDark() ? "light" : "dark");
      applyTheme();
    };
    element("x-sign-out").onclick = () => {
      localStorage.removeItem(KEY);
      location.reload();
    };
    start().catch((error) => {
      element("x-failure").querySelector("p").textContent = error.message;
      show("x-failure");
    });
  });
})();
