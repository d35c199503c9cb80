const RING = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";

const PATHS = {
  alert: `${RING}M12 7.5v5M12 16v.5`,
  back: "M19 12H5M11 6l-6 6 6 6",
  box: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  chat: "M4 5h16v11h-9l-5 4v-4H4z",
  check: "M5 12.5l4.5 4.5L19 7.5",
  close: "M6 6l12 12M18 6L6 18",
  code: "M8 7l-5 5 5 5M16 7l5 5-5 5",
  contrast: `${RING}M12 3v18M12 8l5.5-3M12 13l8.3-4.5M12 18l9-5`,
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  done: `${RING}M8 12.3l2.8 2.8L16 9.5`,
  key: "M3.5 16a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0M11.3 12.7L20 4M16.5 7.5l3 3",
  lines: "M4 6h16M4 12h16M4 18h10",
  layers: "M12 4l9 5-9 5-9-5zM3 14.5l9 5 9-5",
  plus: "M12 5v14M5 12h14",
  search: "M4 10.5a6.5 6.5 0 1 0 13 0a6.5 6.5 0 1 0-13 0M15.5 15.5L20 20",
  server: "M4 4h16v7H4zM4 13h16v7H4zM7.5 7.5H8M7.5 16.5H8",
  stop: "M6 6h12v12H6z",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }) {
  return (
    <svg className="glyph" viewBox="0 0 24 24" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
