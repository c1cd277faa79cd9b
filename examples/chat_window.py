"""A chat window that stays responsive while the model writes, with a button to stop it."""

import queue
import threading
import tkinter as tk
from tkinter import ttk
from tkinter.scrolledtext import ScrolledText

import click

import pyllama as pl


class ChatWindow(tk.Tk):
    def __init__(self, talk: pl.Conversation) -> None:
        super().__init__()
        self.title("pyllama")
        self.talk = talk
        self.turn: pl.Turn | None = None
        # Only the main thread may touch Tk, so the reader sends it text and a style, and then None.
        self.inbox: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()

        self.log = ScrolledText(self, width=60, height=16, wrap="word", state="disabled")
        self.log.configure(font="TkTextFont", padx=12, pady=8, relief="flat")
        self.log.tag_configure("user", foreground="#0b5cad", spacing3=6)
        self.log.tag_configure("note", foreground="#767676")
        self.log.pack(fill="both", expand=True)
        bar = ttk.Frame(self, padding=8)
        bar.pack(side="bottom", fill="x", before=self.log.frame)
        self.entry = ttk.Entry(bar)
        self.entry.pack(side="left", fill="both", expand=True, padx=(0, 8))
        self.entry.bind("<Return>", lambda event: self.ask())
        self.entry.focus()
        self.stop_button = ttk.Button(bar, text="Stop", command=self.stop, state="disabled")
        self.stop_button.pack(side="right")

    def ask(self) -> None:
        if self.turn or not (message := self.entry.get().strip()):
            return
        self.entry.delete(0, "end")
        self.write(f"{message}\n", "user")
        self.turn = self.talk.stream(message)
        self.stop_button["state"] = "normal"
        threading.Thread(target=self.read, args=[self.turn], daemon=True).start()
        self.poll()

    def stop(self) -> None:
        if self.turn:
            self.turn.cancel()
        self.entry.focus()

    def read(self, turn: pl.Turn) -> None:
        try:
            for chunk in turn:
                self.inbox.put((chunk.text, "reply"))
            if turn.result().finish_reason == "cancelled":
                self.inbox.put((" [stopped]", "note"))
        except pl.Error as error:
            self.inbox.put((f"[{error}]", "note"))
        finally:
            self.inbox.put(None)

    def poll(self) -> None:
        while not self.inbox.empty():
            if (piece := self.inbox.get()) is None:
                self.write("\n\n", "reply")
                self.turn, self.stop_button["state"] = None, "disabled"
                return
            self.write(*piece)
        self.after(20, self.poll)

    def write(self, text: str, style: str) -> None:
        self.log["state"] = "normal"
        self.log.insert("end", text, style)
        self.log["state"] = "disabled"
        self.log.see("end")


@click.command(help=__doc__)
@click.argument("model")
def main(model: str) -> None:
    with pl.LLM(model, n_ctx=4096, parallel=1, progress=True) as llm:
        ChatWindow(llm.conversation(overflow="drop_oldest")).mainloop()


if __name__ == "__main__":
    main()
