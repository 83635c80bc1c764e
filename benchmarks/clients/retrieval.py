"""A retrieval application on LangChain, with its three models behind one port.

    python benchmarks/clients/retrieval.py [URL]

It imports nothing of tokenmill's. docs/retrieval.md has the server's command and the packages. The
exit status is 1 if a question does not find its passage.
"""

import sys

from langchain_classic.retrievers import ContextualCompressionRetriever
from langchain_cohere import CohereRerank
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

PASSAGES = {  # With a question that each answers.
    "The mill at Ashford was built in 1782, of stone from the quarry.": "How old is the mill?",
    "The wheel is driven by the river Lenn, which runs fastest in March.": "What turns the wheel?",
    "A sack of flour costs nine pounds, and a sack of bran four.": "What is the price of flour?",
    "Visitors may come from ten until five, except on Mondays.": "When can I visit?",
    "The miller, Edith Crane, took over from her uncle in 2009.": "Who is the miller?",
    "The cafe beside the pond serves soup and bread at noon.": "Where can I eat lunch?",
}


def main(url="http://127.0.0.1:8000"):
    openai = {"base_url": f"{url}/v1", "api_key": "unused"}
    embeddings = OpenAIEmbeddings(
        model="sentence-transformers/all-MiniLM-L6-v2", check_embedding_ctx_length=False, **openai
    )
    reranker = CohereRerank(
        model="cross-encoder/ms-marco-MiniLM-L6-v2", base_url=url, cohere_api_key="unused", top_n=1
    )
    chat = ChatOpenAI(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0, max_tokens=24, **openai
    )

    store = InMemoryVectorStore.from_texts(list(PASSAGES), embeddings)
    retriever = ContextualCompressionRetriever(
        base_retriever=store.as_retriever(search_kwargs={"k": 3}), base_compressor=reranker
    )
    prompt = ChatPromptTemplate.from_template("{passage}\n\nAnswer in a few words: {question}")
    chain = prompt | chat | StrOutputParser()
    num_found = 0
    for passage, question in PASSAGES.items():
        (found,) = retriever.invoke(question)
        num_found += found.page_content == passage
        answer = "".join(chain.stream({"passage": found.page_content, "question": question}))
        print(f"{question}\n  Found: {found.page_content}\n  Answer: {answer}")
    print(f"{num_found} of {len(PASSAGES)} questions found their passage.")
    return 0 if num_found == len(PASSAGES) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
