const MAX_BYTES = 8 * 2 ** 20; // the server's limit on a body

/** A JSON file in UTF-8 or UTF-16, with a byte order mark or without, and any kind of line end. */
export async function readText(file: File): Promise<string> {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over the limit of 8 MiB.`);
  const data = new Uint8Array(await file.arrayBuffer());
  // JSON starts with an ASCII character, so in UTF-16 one of its first two bytes is zero.
  const isBigEndian = data[0] === 0xfe || data[0] === 0;
  const isLittleEndian = data[0] === 0xff || data[1] === 0;
  const encoding = isBigEndian ? "utf-16be" : isLittleEndian ? "utf-16le" : "utf-8";
  const advice = new Error(`${file.name} is not UTF-8 or UTF-16 text. Save it as UTF-8.`);
  let text: string;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(data);
  } catch {
    throw advice;
  }
  if (text.includes("\0")) throw advice;
  return text.replace(/\r\n?/g, "\n");
}
