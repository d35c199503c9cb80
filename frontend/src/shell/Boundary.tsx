import { Component, type ReactNode } from "react";
import { Notice } from "../ui/Notice";

/** Keeps a bug in one page from blanking the whole console. */
export class Boundary extends Component<{ children: ReactNode }, { error?: Error }> {
  state: { error?: Error } = {};

  static getDerivedStateFromError(error: Error) {
    return { error };
  }

  render() {
    if (!this.state.error) return this.props.children;
    return (
      <Notice tone="error" title="This page hit a bug. Reload it to try again.">
        {this.state.error.message}
      </Notice>
    );
  }
}
