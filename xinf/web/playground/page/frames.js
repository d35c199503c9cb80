// Gradio draws every frame of a reply. A slow device would fall ever further behind, and never get
// to a press of Stop. This joins the frames that arrived while the browser was busy.
function joinLateFrames(reply) {
  const begun = new Set();
  let unfinished = "";

  // An event's first frame holds its outputs. Each later one holds a list of edits to each output.
  function join(messages) {
    const joined = [];
    let open = null;
    for (const message of messages) {
      const isFrame = message.msg === "process_generating" && message.success;
      const holdsEdits = isFrame && begun.has(message.event_id);
      if (isFrame) begun.add(message.event_id);
      if (holdsEdits && open?.event_id === message.event_id) {
        message.output.data.forEach((edits, index) => open.output.data[index].push(...edits));
      } else {
        joined.push(message);
        open = holdsEdits ? message : null;
      }
    }
    return joined;
  }

  async function transform(text, stream) {
    const events = (unfinished + text).split("\n\n");
    unfinished = events.pop();
    const messages = events.map((event) => JSON.parse(event.slice("data:".length)));
    for (const message of join(messages)) stream.enqueue(`data: ${JSON.stringify(message)}\n\n`);
    await new Promise((resolve) => setTimeout(resolve)); // the visitor's turn
  }

  const body = reply.body
    .pipeThrough(new TextDecoderStream())
    .pipeThrough(new TransformStream({ transform }))
    .pipeThrough(new TextEncoderStream());
  return new Response(body, reply);
}
