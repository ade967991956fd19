// Gradio's loading screen leaves its timer and its spinner running after it has gone. They ask for sixty frames a
// second for as long as the tab lives, which takes about a tenth of the speed of a model on two cores.

const LEFT_RUNNING = 2;
const STEADY_FRAMES = 20;

/** Cancels those loops, once they have been all that asks for frames for a while. */
export function stopLeftOverAnimations() {
  let [last, steady, tries] = [0, 0, 600];
  const look = () => {
    const id = requestAnimationFrame(look);
    const others = id - last - 1; // ids count up, so these are the requests since the last look
    [last, steady] = [id, others <= LEFT_RUNNING ? steady + 1 : 0];
    if (steady < STEADY_FRAMES && --tries > 0) return;
    cancelAnimationFrame(id);
    // This runs before or after them within a frame, so they have asked again only once the frame is over.
    setTimeout(() => {
      const next = requestAnimationFrame(() => {});
      if (steady < STEADY_FRAMES || next - id > LEFT_RUNNING + 1) return;
      for (let other = id - others; other < next; other++) cancelAnimationFrame(other);
    });
  };
  look();
}
